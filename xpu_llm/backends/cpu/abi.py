"""The kernel library's C interface. Its structures are read from csrc/abi.h."""

import ctypes
import re
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

from xpu_llm.layers.kind import Activation
from xpu_llm.quant.stored_formats import SUPER_BLOCK_FORMATS

_PLAIN = (
    "float32",
    "float16",
    "bfloat16",
    "integer",
    "table",
    "fp8_e4m3",
    "fp8_e5m2",
    "mxfp4",
    "rotated",
    "int16",
)
ENCODINGS = {name: value for value, name in enumerate([*_PLAIN, *SUPER_BLOCK_FORMATS, "nvfp4"])}

CACHE_ENCODINGS = ENCODINGS | {
    "int8": ENCODINGS["integer"],
    "float8_e4m3fn": ENCODINGS["fp8_e4m3"],
    "float8_e5m2": ENCODINGS["fp8_e5m2"],
}

ACTIVATIONS = {name: value for value, name in enumerate(get_args(Activation))}

_INT = ctypes.c_int64
_POINTER = ctypes.c_void_p


def _read_structures() -> dict[str, Any]:
    types: dict[str, Any] = {"int64_t": _INT, "double": ctypes.c_double, "Encoding": _INT, "Activation": _INT}
    header = (Path(__file__).parent / "csrc/abi.h").read_text()
    for name, body in re.findall(r"(?ms)^struct (\w+) \{(.*?)^\};", header):
        members = re.findall(r"(?m)^ +(?:const )?(\w+)(\*?) (\w+);", body)
        fields = [(member, _POINTER if star else types[kind]) for kind, star, member in members]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


_STRUCTURES = _read_structures()
Matrix, Cache, Rows, StateBatch, Call = itemgetter("Matrix", "Cache", "Rows", "StateBatch", "Call")(
    _STRUCTURES
)


@cache
def arguments_of(op: str) -> Any:
    return _STRUCTURES[f"{op.title().replace('_', '')}Args"]


# The other exported functions: result type, then argument types.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "xl_supports": (_INT, ctypes.c_char_p),
    "xl_pool_create": (_POINTER, _INT, _POINTER, _POINTER),
    "xl_pool_destroy": (None, _POINTER),
    "xl_pool_spin_for": (None, _POINTER, _INT),
    "xl_replay": (None, _POINTER, _POINTER, _INT),
    "xl_read_memory": (_INT, _POINTER, _POINTER, _INT),
    "xl_linear_scratch_bytes": (_INT, _INT, _INT),
    "xl_attention_scratch_bytes": (_INT, _INT, _INT, _INT),
    "xl_experts_scratch_bytes": (_INT, _INT, _INT, _INT, _INT),
    "xl_multiply_heads_scratch_bytes": (_INT, _INT, _INT, _INT),
    "xl_low_rank_scratch_bytes": (_INT, _INT, _INT),
    "xl_sample_scratch_bytes": (_INT, _INT, _INT),
}
