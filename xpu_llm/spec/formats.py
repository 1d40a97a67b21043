"""Weight formats by name and size, and the choice of formats for one run."""

from dataclasses import dataclass, replace

from xpu_llm.spec.errors import InputError
from xpu_llm.spec.sizes import ceil_div

SCALE_BYTES = 2
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
WHOLE_ROW = -1  # as a group size


@dataclass(frozen=True)
class WeightFormat:
    """With a `group_size`, each group of columns has a scale, and perhaps an offset, beside its codes."""

    name: str
    bits: int
    group_size: int | None = None
    group_bytes: int = SCALE_BYTES
    rows_per_scale: int = 1
    permutes_columns: bool = False  # then a matrix has an int32 for each column too

    def row_bytes(self, columns: int) -> int:
        return self.matrix_bytes(1, columns)

    def matrix_bytes(self, rows: int, columns: int) -> int:
        if self.group_size is None:
            return rows * columns * self.bits // 8
        size = max(columns, 1) if self.group_size == WHOLE_ROW else self.group_size
        group = rows * ceil_div(size * self.bits, 8) + ceil_div(rows, self.rows_per_scale) * self.group_bytes
        return ceil_div(columns, size) * group + 4 * columns * self.permutes_columns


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
# ipex-llm's other formats: the planner knows their sizes, and the engine has no kernels for them.
PLANNED_FORMATS = FORMATS | {
    format.name: format
    for format in (
        WeightFormat("asym_int4", 4, 32, 2 * SCALE_BYTES),
        WeightFormat("sym_int5", 5, 32),
        WeightFormat("asym_int5", 5, 32, 2 * SCALE_BYTES),
        WeightFormat("nf3", 3, 64),
        WeightFormat("nf4", 4, 64),
        WeightFormat("fp4", 4, 64),
        WeightFormat("fp6", 6, 64),
        WeightFormat("fp8_e5m2", 8, 64),
        WeightFormat("fp8_e4m3", 8, 64),
    )
}


@dataclass(frozen=True)
class Precision:
    layers: WeightFormat
    vocabulary: WeightFormat  # of the embedding and the output head
    dtype: str  # of the matrices that stay in floats, and of a GPU's activations
    kv_dtype: str


@dataclass(frozen=True)
class RequestedPrecision:
    """What the user asked for; None is left to `resolve`."""

    low_bit: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    group_size: int | None = None

    def resolve(self, checkpoint_dtype: str, checkpoint_format: WeightFormat | None = None) -> Precision:
        dtype = self.dtype or checkpoint_dtype
        if checkpoint_format is not None:
            if self.low_bit or self.group_size:
                raise InputError(
                    f"This checkpoint is already quantized ({checkpoint_format.name}). "
                    "Leave out --load-in-low-bit and --group-size, or use its float original."
                )
            return Precision(checkpoint_format, FORMATS[dtype], dtype, self.kv_dtype or dtype)
        layers = PLANNED_FORMATS[self.low_bit or dtype]
        if layers.group_size is None:
            return Precision(layers, layers, layers.name, self.kv_dtype or self.dtype or layers.name)
        # Errors in the head reach the logits undamped, so it keeps 8 bits. For keys and values
        # float16 has three more bits of precision than bfloat16, at the same size.
        layers = replace(layers, group_size=self.group_size or layers.group_size)
        dtype = self.dtype or "float16"
        return Precision(layers, SYM_INT8, dtype, self.kv_dtype or dtype)
