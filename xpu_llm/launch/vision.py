"""Whether a model can be shown images, and within which limits the planner may choose."""

from dataclasses import replace

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.image_processing import read_image_processing
from xpu_llm.checkpoint.vision import find_vision
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.memory.plan import OptionalVision, RunConfig

_FEW_IMAGES = 4  # in a prompt, if there is no room for the default
_SMALL_SHARE = 4  # and so many times fewer pixels, if there is still none


def with_vision(config: RunConfig, args: EngineArgs) -> RunConfig:
    """A tower that cannot be used leaves the text model whole, unless a flag names its file."""
    if config.model.pools:
        return config
    if args.language_model_only or (per_prompt := _images_per_prompt(args)) == 0:
        flag = "--language-model-only" if args.language_model_only else "--limit-mm-per-prompt"
        return replace(config, why_no_images=f"{flag} turns images off")
    options = Fields(args.mm_processor_kwargs or {}, "--mm-processor-kwargs")
    most_pixels = options.count("max_pixels") if "max_pixels" in options else None
    source = args.weights_source()
    try:
        if (found := find_vision(source, config.model, args.mmproj)) is None:
            return config
        spec = found.spec
        processing = read_image_processing(source, spec.family, spec.patch_size, spec.merge, found.mmproj)
    except InputError as error:
        if args.mmproj is not None:
            raise
        return replace(config, why_no_images=f"its vision tower cannot be used: {str(error).rstrip('.')}")
    usual, few = processing.limits(per_prompt, most_pixels), per_prompt or _FEW_IMAGES
    small = most_pixels or usual.most_pixels // _SMALL_SHARE
    choices = dict.fromkeys((usual, processing.limits(few, most_pixels), processing.limits(few, small)))
    is_asked = bool(args.mmproj or per_prompt or most_pixels)
    return replace(config, optional_vision=OptionalVision(spec, processing, tuple(choices), is_asked))


def _images_per_prompt(args: EngineArgs) -> int | None:
    limit = (args.limit_mm_per_prompt or {}).get("image")
    return limit.get("count") if isinstance(limit, dict) else limit
