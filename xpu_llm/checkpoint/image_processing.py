"""Reads how a model's images are resized: from its processor's files, or from its mmproj file's settings."""

from contextlib import suppress

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.header import DamageError, VersionError, read_header
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.spec.images import ImageProcessing
from xpu_llm.spec.images.families import Gemma3Images, Gemma4Images, MistralImages, QwenImages, SmolVlmImages

_LANCZOS, _BILINEAR, _BICUBIC, _LAST_FILTER = 1, 2, 3, 5  # Pillow's
_LONGEST_SPLIT_EDGE = 4096
_HEADER_BYTES = 1 << 19  # an mmproj file has no vocabulary


def read_image_processing(
    source: ModelSource, family: str, patch_size: int, merge: int, mmproj: tuple[ModelSource, str] | None
) -> ImageProcessing:
    """What the files leave out is as in the family's own checkpoints."""
    fields, tower = _of_mmproj(*mmproj) if mmproj else _of_processor(source)
    size = fields.section("size") if isinstance(fields.values.get("size"), dict) else Fields({}, "")

    def common(default_filter: int) -> tuple[int, int, int]:
        if (resample := fields.count("resample", default_filter, least=0)) > _LAST_FILTER:
            raise fields.invalid("resample", f"one of Pillow's filters, 0 to {_LAST_FILTER}")
        return patch_size, merge, resample

    if family.startswith("qwen"):
        least, most = (56**2, 3584**2) if family.startswith("qwen2") else (256**2, 4096**2)
        return QwenImages(
            *common(_BICUBIC),
            fields.count("min_pixels", size.count("shortest_edge", size.count("min_pixels", least))),
            fields.count("max_pixels", size.count("longest_edge", size.count("max_pixels", most))),
        )
    if family == "idefics3":
        side = tower.count("image_size", fields.section("max_image_size").count("longest_edge", 512))
        edge = min(size.count("longest_edge", 4 * side), _LONGEST_SPLIT_EDGE)
        return SmolVlmImages(*common(_LANCZOS), side, edge, fields.flag("do_image_splitting", True))
    if family == "gemma3":
        return Gemma3Images(*common(_BILINEAR), tower.count("image_size", size.count("height", 896)))
    if family == "gemma4":
        return Gemma4Images(*common(_BICUBIC), fields.count("max_soft_tokens", 280))
    if family == "mistral3":
        # The tower has positions for no more than its own size.
        most = max(tower.count("image_size", 1540) // (patch_size * merge), 1) * patch_size * merge
        return MistralImages(*common(_BICUBIC), min(size.count("longest_edge", most), most))
    raise InputError(f"Images cannot be prepared for the family {family}.")


def image_processor(source: ModelSource) -> Fields:
    """Newer versions of transformers save it within the processor's file, and look there first."""
    if (path := source.find("processor_config.json")) and "image_processor" in (whole := Fields.read(path)):
        return whole.section("image_processor")
    path = source.find("preprocessor_config.json")
    return Fields.read(path) if path else Fields({}, source.name)


def _of_processor(source: ModelSource) -> tuple[Fields, Fields]:
    """The image processor's settings and the tower's."""
    return image_processor(source), source.config().section("vision_config")


def _of_mmproj(home: ModelSource, name: str) -> tuple[Fields, Fields]:
    """The same two, under a processor's names."""
    settings = _settings(home, name)
    tower = {key.removeprefix("clip.vision."): value for key, value in settings.items()}
    fields = {
        "min_pixels": tower.get("image_min_pixels"),
        "max_pixels": tower.get("image_max_pixels"),
        "size": {"longest_edge": tower.get("preproc_image_size")},
    }
    return Fields(fields, name), Fields(tower, name)


def _settings(home: ModelSource, name: str) -> dict[str, object]:
    """Without downloading the weights, if the hub sends a part of a file."""
    try:
        with suppress(EOFError):
            return read_header(home.read(name, 0, _HEADER_BYTES) or b"").values
        with home.require(name).open("rb") as file:
            return read_header(file.read(16 * _HEADER_BYTES)).values
    except (EOFError, OSError, DamageError, VersionError):
        raise InputError(f"Cannot read the settings of {name}: it is damaged.") from None
