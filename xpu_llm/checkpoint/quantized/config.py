"""Reads from `quantization_config` how a ready-quantized checkpoint stores each module."""

from collections.abc import Callable

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint import saved_model
from xpu_llm.checkpoint.quantized.methods import (
    AutoRound,
    Awq,
    BitsAndBytes,
    CompressedTensors,
    Fp8,
    Gptq,
    ModelOpt,
    Mxfp4,
    Ours,
    Quantization,
)

METHODS: dict[str, Callable[[Fields], Quantization]] = {
    kind.method: kind
    for kind in (Gptq, Awq, AutoRound, Fp8, Mxfp4, ModelOpt, BitsAndBytes, CompressedTensors)
}
# As other tools and their versions have called them.
METHOD_ALIASES = {
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "intel/auto-round": "auto-round",
    "auto_round": "auto-round",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
    "fbgemm_fp8": "fp8",
    "compressed_tensors": "compressed-tensors",
}


def read_quantization(config: Fields) -> Quantization:
    older_bitsandbytes = "load_in_4bit" in config or "load_in_8bit" in config
    method = config.text("quant_method", "bitsandbytes" if older_bitsandbytes else None).lower()
    if saved_model.is_ours(config):
        return Ours(config)
    if (kind := METHODS.get(METHOD_ALIASES.get(method, method))) is None:
        kind_of_weights = f" ({config.values['quant_algo']})" if "quant_algo" in config else ""
        raise InputError(
            f"{config.origin}: quant_method {method!r}{kind_of_weights} is not supported. "
            f"Known: {', '.join(METHODS)}."
        )
    return kind(config)
