"""The precision that a call asks for: in ipex-llm's arguments, or in a `quantization_config`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.quantized.config import METHOD_ALIASES
from xpu_llm.lowbit.arguments import read_dtype
from xpu_llm.quant.format_names import format_named
from xpu_llm.quant.schemes import Scheme

_BITSANDBYTES = "bitsandbytes"
_FOUR_BIT_TYPES = ("nf4", "fp4")
# A config always has these. At its class's default, given here, one may mean that the caller did not care.
_DEFAULTS = {
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "zero_point": True,
    "bnb_4bit_quant_type": "fp4",
}


@dataclass(frozen=True)
class Request:
    named: str | None = None  # load_in_low_bit
    bits: int | None = None
    # The rest comes from a quantization_config.
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    configured: str | None = None  # the format that stands for bitsandbytes' settings
    dtype: torch.dtype | None = None
    skipped: tuple[str, ...] = ()
    spares_head: bool = False

    @property
    def is_empty(self) -> bool:
        return self.named is None and self.bits is None and self.method is None

    def low_bit(self, name: object) -> str | None:
        """The format for a checkpoint that no other tool has quantized."""
        if self.method not in (None, _BITSANDBYTES):
            raise InputError(
                f"quantization_config asks for {self.method}, and {name} is no such checkpoint. Leave it out "
                "and name a format in load_in_low_bit, or run `xpu-llm quantize --calibrate`."
            )
        return self.named or self.configured or (f"sym_int{self.bits}" if self.bits else None)

    def check_agrees(self, name: object, methods: Sequence[str], config: Fields, scheme: Scheme) -> None:
        """With a checkpoint that is quantized already, most of it in `scheme`."""
        differing = [key for key, value in self.settings.items() if config.values.get(key, value) != value]
        if self.method not in (None, *methods):
            asked = f"quantization_config asks for {self.method}"
        elif differing:
            asked = f"quantization_config has another {differing[0]} than its {config.values[differing[0]]}"
        elif self.bits not in (None, scheme.bits or scheme.format.bits):
            asked = f"the call asks for {self.bits} bits"
        elif self.named is not None and not _describes(self.named, scheme):
            asked = f"the call asks for {self.named}"
        else:
            return
        raise InputError(
            f"{name} is already quantized ({scheme.name}), and {asked}. "
            "Leave that out, or load its float original."
        )


def _describes(low_bit: str, scheme: Scheme) -> bool:
    held = scheme.format
    if low_bit.lower() == "fp8":  # either kind
        return held.name.startswith("fp8")
    # In ipex-llm, every GPTQ or AWQ checkpoint is asym_int4.
    is_four_bit_integer = scheme.bits == 4 and held.is_integer
    return (asked := format_named(low_bit).name) == held.name or (
        asked == "asym_int4" and is_four_bit_integer
    )


def take_request(kwargs: dict[str, Any], load_in_4bit: bool, load_in_low_bit: str | None) -> Request:
    """Removes `load_in_8bit` and `quantization_config` from `kwargs`."""
    load_in_8bit, given = kwargs.pop("load_in_8bit", False), kwargs.pop("quantization_config", None)
    if load_in_4bit and load_in_8bit:
        raise InputError("load_in_4bit means sym_int4, and load_in_8bit sym_int8. Give one of them.")
    named = load_in_low_bit or None
    bits = None if named else 4 if load_in_4bit else 8 if load_in_8bit else None
    if given is None:
        return Request(named, bits)
    request = _read_config(_as_fields(given))
    if bits and request.bits not in (None, bits):
        raise InputError(
            f"quantization_config asks for {request.bits} bits, and load_in_{bits}bit for {bits}."
        )
    if named and request.configured not in (None, format_named(named).name):
        raise InputError(
            f"quantization_config asks for {request.configured}, and load_in_low_bit for {named}. "
            "Give one of them."
        )
    return replace(request, named=named, bits=request.bits or bits)


def _read_config(config: Fields) -> Request:
    if config.flag("dequantize", False):
        raise InputError("quantization_config: dequantize is not supported. Use transformers' own class.")
    settings = {
        key: config.values[key] for key, usual in _DEFAULTS.items() if config.values.get(key, usual) != usual
    }
    if (method := method_of(config)) == _BITSANDBYTES:
        return replace(_read_bitsandbytes(config), settings=settings)
    return Request(bits=config.count("bits") if "bits" in config else None, method=method, settings=settings)


def method_of(config: Fields) -> str:
    has_flags = "load_in_4bit" in config or "load_in_8bit" in config
    method = config.text("quant_method", _BITSANDBYTES if has_flags else None).lower()
    return METHOD_ALIASES.get(method, method)


def _as_fields(given: Any) -> Fields:
    if not (isinstance(given, Mapping) or hasattr(given, "to_dict")):
        raise InputError(
            f"quantization_config must be a config such as BitsAndBytesConfig, or its dict, not {given!r}."
        )
    values = given if isinstance(given, Mapping) else given.to_dict()
    # Methods are enums, and types may be torch's.
    plain = {k: str(v) if isinstance(v, torch.dtype) else getattr(v, "value", v) for k, v in values.items()}
    return Fields(plain, "quantization_config")


def _read_bitsandbytes(config: Fields) -> Request:
    if (in_4bit := config.flag("load_in_4bit", False)) == config.flag("load_in_8bit", False):
        raise InputError("quantization_config must set one of load_in_4bit and load_in_8bit.")
    # A list replaces the default, which is the head.
    skipped, spares_head = _skipped_modules(config), "llm_int8_skip_modules" not in config
    request = Request(
        bits=8, method=_BITSANDBYTES, configured="sym_int8", skipped=skipped, spares_head=spares_head
    )
    if not in_4bit:
        return request
    if (low_bit := config.text("bnb_4bit_quant_type", "fp4")) not in _FOUR_BIT_TYPES:
        raise config.invalid("bnb_4bit_quant_type", " or ".join(_FOUR_BIT_TYPES))
    try:
        dtype = read_dtype(config.text("bnb_4bit_compute_dtype", "float32"))
    except InputError:
        raise config.invalid("bnb_4bit_compute_dtype", "float32, bfloat16 or float16") from None
    # float32 is that setting's default, and must not double the size of the embedding and the head.
    return replace(request, configured=low_bit, bits=4, dtype=None if dtype == torch.float32 else dtype)


def _skipped_modules(config: Fields) -> tuple[str, ...]:
    entries = config.values.get("llm_int8_skip_modules", [])
    try:
        if isinstance(entries, list | tuple):
            return tuple(re.compile(entry).pattern for entry in entries)
    except (TypeError, re.error):
        pass
    raise config.invalid("llm_int8_skip_modules", "a list of module names and patterns")
