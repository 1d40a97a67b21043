"""GGUF's tensor types, and the formats that hold those that are read."""

from dataclasses import dataclass

from xpu_llm.quant.formats import FORMATS, MXFP4, WeightFormat
from xpu_llm.quant.schemes import Scheme
from xpu_llm.quant.stored_formats import SUPER_BLOCK_FORMATS


@dataclass(frozen=True)
class TensorType:
    name: str
    block_columns: int
    block_bytes: int
    scheme: Scheme | None = None  # None: floats

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_columns * self.block_bytes


def _blocks(name: str, format: WeightFormat) -> TensorType:
    assert format.group_size is not None
    return TensorType(name, format.group_size, format.row_bytes(1), Scheme(name, format))


_PLAIN = {
    2: ("Q4_0", "sym_int4"),
    3: ("Q4_1", "asym_int4"),
    6: ("Q5_0", "sym_int5"),
    7: ("Q5_1", "asym_int5"),
}
_SUPER_BLOCKS = {
    **dict(enumerate(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"), 10)),
    **dict(enumerate(("IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"), 16)),
    29: "IQ1_M",
}
# By their number in a file.
TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    **{number: _blocks(name, FORMATS[format]) for number, (name, format) in _PLAIN.items()},
    8: _blocks("Q8_0", FORMATS["sym_int8"]),
    **{number: _blocks(name, SUPER_BLOCK_FORMATS[name]) for number, name in _SUPER_BLOCKS.items()},
    39: TensorType("MXFP4", 32, 17, Scheme("MXFP4", MXFP4)),
}
OTHER_TYPE_NAMES = {
    9: "Q8_1",
    15: "Q8_K",
    **dict(enumerate(("I8", "I16", "I32", "I64", "F64"), 24)),
    **dict(enumerate(("TQ1_0", "TQ2_0"), 34)),
    **dict(enumerate(("NVFP4", "Q1_0"), 40)),
}
