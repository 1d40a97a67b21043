"""Reads from `quantization_config` how large a ready-quantized checkpoint's weights are."""

import re
from collections.abc import Callable

from xpu_llm.spec import saved_model
from xpu_llm.spec.config_file import Fields
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import SCALE_BYTES, WHOLE_ROW, StoredFormats, WeightFormat

_ZERO_POINT_BYTES = 1
_FLOAT32_BYTES = 4

# Modules as the lists of those to leave in floats name them. One keeps its whole stacked weight in floats.
_MODULES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj"),
    "output": ("self_attn.o_proj",),
    "state_input": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz"),
    "state_output": ("linear_attn.out_proj",),
    "gate_up": ("mlp.up_proj", "mlp.gate_proj", "mlp.gate_up_proj", "mlp.shared_expert.up_proj"),
    "down": ("mlp.down_proj", "mlp.shared_expert.down_proj"),
    "experts_gate_up": ("mlp.experts.0.up_proj", "block_sparse_moe.experts.0.w3"),
    "experts_down": ("mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2"),
}


def _group_size(config: Fields, default: int) -> int:
    return WHOLE_ROW if config.values.get("group_size") == -1 else config.count("group_size", default)


def _bits(config: Fields, key: str, default: int | None = None) -> int:
    if (bits := config.count(key, default)) > 8:
        raise config.invalid(key, "at most 8")
    return bits


def _integers(name: str, bits: int, group_size: int, symmetric: bool, permuted: bool = False) -> WeightFormat:
    group_bytes = SCALE_BYTES + (0 if symmetric else _ZERO_POINT_BYTES)
    return WeightFormat(
        name, bits, group_size, group_bytes, permutes_columns=permuted and group_size != WHOLE_ROW
    )


def _eight_bit_floats(name: str, config: Fields, block_key: str) -> WeightFormat:
    block = config.values.get(block_key, [1, WHOLE_ROW])
    if block_key in config and not (
        isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    ):
        raise config.invalid(block_key, "two positive whole numbers")
    return WeightFormat(name, 8, block[1], _FLOAT32_BYTES, rows_per_scale=block[0])


def _gptq(config: Fields) -> WeightFormat:
    symmetric, permuted = config.flag("sym", True), config.flag("desc_act", False)
    return _integers("gptq", _bits(config, "bits"), _group_size(config, 128), symmetric, permuted)


def _awq(config: Fields) -> WeightFormat:
    return _integers(
        "awq", _bits(config, "bits", 4), _group_size(config, 128), not config.flag("zero_point", True)
    )


def _bitsandbytes(config: Fields) -> WeightFormat:
    if config.flag("load_in_8bit", False):
        return WeightFormat("bitsandbytes", 8, WHOLE_ROW, _FLOAT32_BYTES)
    return WeightFormat("bitsandbytes", 4, 64, _FLOAT32_BYTES)  # nested scales are expanded at load


def _compressed_tensors(config: Fields) -> WeightFormat:
    groups = config.section("config_groups")
    formats = set()
    for name in groups.values:
        weights = groups.section(name).section("weights")
        bits = _bits(weights, "num_bits")
        if weights.text("type", "int") == "float" and bits == 8:
            formats.add(_eight_bit_floats("compressed-tensors", weights, "block_structure"))
        else:
            permuted = weights.values.get("actorder") in (True, "group")
            symmetric = weights.flag("symmetric", True)
            formats.add(
                _integers("compressed-tensors", bits, _group_size(weights, WHOLE_ROW), symmetric, permuted)
            )
    if len(formats) != 1:
        raise InputError(f"{groups.origin} must describe exactly one weight format, not {len(formats)}.")
    return formats.pop()


METHODS: dict[str, Callable[[Fields], WeightFormat]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": lambda config: _eight_bit_floats("fp8", config, "weight_block_size"),
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
}


def read_formats(config: Fields) -> StoredFormats:
    older_bitsandbytes = "load_in_4bit" in config or "load_in_8bit" in config
    method = config.text("quant_method", "bitsandbytes" if older_bitsandbytes else None).lower()
    if method == saved_model.METHOD:
        return saved_model.read_described_model(config)
    if method not in METHODS:
        raise InputError(
            f"{config.origin}: quant_method {method!r} is not supported. Known: {', '.join(METHODS)}."
        )
    return StoredFormats(METHODS[method](config))


def read_float_weights(config: Fields) -> Callable[[int], frozenset[str]]:
    """For each layer, the weights that the checkpoint left unquantized."""
    names, patterns = set(), []
    for key in ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules"):
        entries = config.values.get(key, [])
        try:
            names |= {
                re.sub(r"^.*?\b(?=layers\.)", "", entry) for entry in entries if not entry.startswith("re:")
            }
            patterns += [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except (TypeError, AttributeError, re.error):
            raise config.invalid(key, "a list of module names and patterns") from None

    def listed(path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        return not names.isdisjoint(runs) or any(pattern.match(f"model.{path}") for pattern in patterns)

    def of_layer(index: int) -> frozenset[str]:
        if not (names or patterns):
            return frozenset()
        return frozenset(
            weight
            for weight, modules in _MODULES.items()
            if any(listed(f"layers.{index}.{m}") for m in modules)
        )

    return of_layer
