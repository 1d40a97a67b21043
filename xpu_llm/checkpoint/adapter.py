"""Reads a PEFT adapter's config and the shapes of its tensors, without torch and without downloading them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.file_names import ADAPTER_CONFIG_FILE
from xpu_llm.checkpoint.names import sources
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.checkpoint.stored_head import read_header
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.adapters import AdapterSpec, LowRank
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import PREFIXES
from xpu_llm.spec.weights import model_weights

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
MOST_RANK = 512
_TENSOR = re.compile(r"((?:base_model\.model\.)?(.+))\.lora_([AB])\.weight")
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|multi_modal_projector|connector|embed_vision|audio_tower)\.")
# They say how it was trained, or what its tensors show anyway. Any other option may change the arithmetic.
_WITHOUT_EFFECT = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
# Other starts change the base model's weights.
_SERVED_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def base_of(source: ModelSource) -> tuple[str, str | None]:
    """The name and the revision of the model that an adapter was trained on."""
    config = Fields.read(source.require(ADAPTER_CONFIG_FILE))
    if not config.values.get("base_model_name_or_path"):
        raise InputError(
            f"{config.origin} does not name its base model. "
            f"Give that as --model, and this as --lora-modules NAME={source.name}."
        )
    return config.text("base_model_name_or_path"), config.text("revision", "") or None


def read_adapter(source: ModelSource, name: str | None, model: ModelSpec, takes_images: bool) -> AdapterSpec:
    config = Fields.read(source.require(ADAPTER_CONFIG_FILE))
    _check_options(config)
    targets, matrices = _targets(model), []
    for (stored, module), shapes in _pairs(source).items():
        if _TOWER.search(module) and not takes_images:
            continue
        (rank, columns), (rows, other_rank) = (shapes.get(half, (0, 0)) for half in "AB")
        if rank != other_rank or not 0 < rank <= MOST_RANK:
            raise InputError(
                f"{source.name}: {module} needs a lora_A and a lora_B of one rank, up to {MOST_RANK}."
            )
        if module not in targets:
            raise _unknown_module(source, config, module, model)
        for layer, part, shape in targets[module]:
            if shape != (rows, columns):
                raise _for_another_model(
                    source, config, f"its {module} is {rows}x{columns}, not {shape[0]}x{shape[1]}"
                )
            matrices.append(LowRank(layer, part, rank, _scale(config, module, rank), stored))
    if not matrices:
        raise InputError(f"{source.name} adapts none of the language model's matrices.")
    return AdapterSpec(name, tuple(matrices))


def _check_options(config: Fields) -> None:
    if (kind := config.text("peft_type", "LORA")).upper() != "LORA":
        raise InputError(f"{config.origin}: peft_type {kind} is not supported. Only LORA is.")
    for key, value in config.values.items():
        if value and key not in _WITHOUT_EFFECT and value not in _SERVED_VALUES.get(key, ()):
            raise InputError(
                f"{config.origin}: {key} {json.dumps(value):.80} is not supported. "
                "Merge the adapter into its model with PEFT's merge_and_unload, and serve that."
            )


def _pairs(source: ModelSource) -> dict[tuple[str, str], dict[str, tuple[int, ...]]]:
    """By the module's name in the file and in the model: the shapes of A and B."""
    if not source.has(ADAPTER_WEIGHTS_FILE):
        raise source.lacks(ADAPTER_WEIGHTS_FILE, f" It has {ADAPTER_CONFIG_FILE}. Only safetensors are read.")
    if not (header := read_header(source, ADAPTER_WEIGHTS_FILE)[0]):
        path = source.require(ADAPTER_WEIGHTS_FILE)
        if not (header := read_header(source, ADAPTER_WEIGHTS_FILE)[0]):
            raise InputError(f"{path} is cut off or damaged. Download, copy or save it again.")
    pairs: dict[tuple[str, str], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        shape = entry.get("shape") if isinstance(entry, dict) else None
        if not ((found := _TENSOR.fullmatch(name)) and isinstance(shape, list) and len(shape) == 2):
            raise InputError(
                f"{source.name} has the tensor {name}, which is not supported: only the layers' matrices "
                "can be adapted. Merge the adapter into its model with PEFT's merge_and_unload."
            )
        pairs[found[1], found[2]][found[3]] = tuple(shape)
    return pairs


def _targets(model: ModelSpec) -> dict[str, list[tuple[int, str, tuple[int, ...]]]]:
    """By module, under any prefix: the layer, and each part that it holds, with the module's shape."""
    targets = defaultdict(list)
    for layer, part, name, shape in dict.fromkeys(_matrices(model.bare)):
        targets[name.removesuffix(".weight")].append((layer, part, shape))
    return targets


def _matrices(model: ModelSpec) -> Iterator[tuple[int, str, str, tuple[int, ...]]]:
    for weight in model_weights(model, RequestedPrecision().resolve("float32")):
        if weight.layer is not None and weight.format and not (weight.experts or weight.heads):
            for part in weight.parts.keys() - {"convolution"}:
                places = (place for prefix in PREFIXES for place in sources(model, weight, part, 0, prefix))
                yield from ((weight.layer, part, place.name, place.shape) for place in places)


def _scale(config: Fields, module: str, rank: int) -> float:
    alphas = config.section("alpha_pattern")
    try:
        key = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise InputError(f"{alphas.origin} has a key that is no regular expression: {error}.") from None
    alpha = config.number("lora_alpha", 8) if key is None else alphas.number(key)
    return float(alpha / rank ** (0.5 if config.flag("use_rslora", False) else 1))


def _unknown_module(source: ModelSource, config: Fields, module: str, model: ModelSpec) -> InputError:
    if _TOWER.search(module):
        return InputError(
            f"{source.name} adapts the vision tower ({module}), which is not supported. "
            "Merge it into its model, or serve only text with --language-model-only."
        )
    if re.search(r"lm_head|\.experts\b|kv_b_proj", module):
        return InputError(f"{source.name} adapts {module}, which is not supported. Merge it into its model.")
    return _for_another_model(
        source, config, f"a {model.family} of {len(model.layers)} layers has no {module}"
    )


def _for_another_model(source: ModelSource, config: Fields, cause: str) -> InputError:
    base = config.values.get("base_model_name_or_path") or "another model"
    return InputError(f"{source.name} is an adapter for {base}, and does not suit this model: {cause}.")
