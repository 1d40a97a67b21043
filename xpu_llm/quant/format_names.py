"""What users call the formats, in ipex-llm's words and others."""

import difflib

from xpu_llm.base.errors import InputError
from xpu_llm.quant.formats import AUTO, FORMATS, WeightFormat

FLOAT_NAMES = {
    "float32": "float32",
    "float": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "fp16": "float16",
}
NARROW_CACHE_NAMES = {
    "int16": "int16",
    "int8": "int8",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
LOW_BIT_NAMES = {name: name for name in FORMATS} | FLOAT_NAMES | {"woq_int4": "sym_int4", "fp8": "fp8_e5m2"}

# ipex-llm's other names, by the format that is nearest to them.
_NEAREST = {
    "rot3": ("q2_k", "gguf_iq1_s", "gguf_iq1_m", "gguf_iq2_xxs", "gguf_iq2_xs"),
    "sym_int4": ("sym_int4_rtn",),
    "asym_int4": ("q4_k", "gguf_q4k_s", "gguf_q4k_m", "asym_int4_rtn"),
    "fp4": ("mixed_fp4",),
    "asym_int5": ("q5_k",),
    "fp6": ("q6_k", "fp6_k"),
    "sym_int8": ("sym_int8_rtn", "mixed_fp8"),
    "fp8_e5m2": ("torch_fp8", "torch_fp8_e5m2"),
    "fp8_e4m3": ("torch_fp8_e4m3",),
}


def low_bit_name(text: object) -> str:
    return AUTO if str(text).lower() == AUTO else format_named(text).name


def format_named(name: object) -> WeightFormat:
    word = str(name).lower()
    if word in LOW_BIT_NAMES:
        return FORMATS[LOW_BIT_NAMES[word]]
    if word == AUTO:
        raise InputError(
            "auto fits a model to a device and a context, so only the server and xpu_llm.LLM take it. "
            "Name a format, such as rot4, or keep their choice with --low-bit-save-path."
        )
    if nearest := next((ours for ours, theirs in _NEAREST.items() if word in theirs), None):
        raise InputError(f"ipex-llm's format {name!r} is not supported. The nearest is {nearest}.")
    close = [known for known in FORMATS if known.endswith(f"_{word}")]
    close = close or difflib.get_close_matches(word, LOW_BIT_NAMES, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise InputError(f"{name!r} is not supported. Supported: {', '.join(FORMATS)}.{hint}")
