"""GGUF's tensor types, and the formats that hold those that are read."""

from dataclasses import dataclass

from xpu_llm.quant.formats import FORMATS
from xpu_llm.quant.schemes import Scheme


@dataclass(frozen=True)
class TensorType:
    name: str
    block_columns: int
    block_bytes: int
    scheme: Scheme | None = None  # None: floats

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_columns * self.block_bytes


def _blocks(name: str, columns: int, size: int, format: str) -> TensorType:
    bits, held = int(name[1]), FORMATS[format]
    return TensorType(name, columns, size, Scheme(name, held, is_converted=held.bits != bits, bits=bits))


# By their number in a file.
TYPES = {
    2: _blocks("Q4_0", 32, 18, "sym_int4"),
    3: _blocks("Q4_1", 32, 20, "asym_int4"),
    6: _blocks("Q5_0", 32, 22, "sym_int5"),
    7: _blocks("Q5_1", 32, 24, "asym_int5"),
    8: _blocks("Q8_0", 32, 34, "sym_int8"),
    12: _blocks("Q4_K", 256, 144, "asym_int4"),
    13: _blocks("Q5_K", 256, 176, "asym_int5"),
    14: _blocks("Q6_K", 256, 210, "sym_int8"),  # it has a scale per 16 columns, which no kernel takes
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
}
OTHER_TYPE_NAMES = {
    **dict(enumerate(("Q8_1", "Q2_K", "Q3_K"), 9)),
    **dict(enumerate(("Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S"), 15)),
    **dict(enumerate(("IQ4_XS", "I8", "I16", "I32", "I64", "F64", "IQ1_M"), 23)),
    **dict(enumerate(("TQ1_0", "TQ2_0"), 34)),
    **dict(enumerate(("MXFP4", "NVFP4", "Q1_0"), 39)),
}
