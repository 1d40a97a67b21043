"""Weight formats by name and size, and the choice of formats for one run."""

from dataclasses import dataclass

from xpu_llm.spec.sizes import ceil_div

SCALE_BYTES = 2
FLOAT_DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class WeightFormat:
    """With a `group_size`, each group of columns is a float16 scale followed by its codes."""

    name: str
    bits: int
    group_size: int | None = None

    def row_bytes(self, columns: int) -> int:
        if self.group_size is None:
            return columns * self.bits // 8
        return ceil_div(columns, self.group_size) * (SCALE_BYTES + self.group_size * self.bits // 8)


SYM_INT4 = WeightFormat("sym_int4", 4, 32)
SYM_INT8 = WeightFormat("sym_int8", 8, 32)
FORMATS = {
    format.name: format
    for format in (
        SYM_INT4,
        SYM_INT8,
        WeightFormat("float32", 32),
        WeightFormat("bfloat16", 16),
        WeightFormat("float16", 16),
    )
}


@dataclass(frozen=True)
class Precision:
    layers: WeightFormat
    vocabulary: WeightFormat  # of the embedding and the output head
    kv_dtype: str


@dataclass(frozen=True)
class RequestedPrecision:
    """What the user asked for; None is left to `resolve`."""

    low_bit: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None

    def resolve(self, checkpoint_dtype: str) -> Precision:
        layers = FORMATS[self.low_bit or self.dtype or checkpoint_dtype]
        if layers.group_size is None:
            return Precision(layers, layers, self.kv_dtype or self.dtype or layers.name)
        # Errors in the head reach the logits undamped, so it keeps 8 bits. For keys and values
        # float16 has three more bits of precision than bfloat16, at the same size.
        return Precision(layers, SYM_INT8, self.kv_dtype or self.dtype or "float16")
