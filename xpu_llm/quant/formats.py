"""Weight formats by name and size, and the choice of formats for one run."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant import levels

SCALE_BYTES = 2
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
AUTO = "auto"  # as a format: each matrix gets its own
OUR_METHOD = "xpu_llm"
GROUP_SIZES = (32, 64, 128)
_LEAST_ROTATED_GROUP = 64
BLOCK_COLUMNS = 32  # codes are packed so many at a time


@dataclass(frozen=True)
class SuperBlock:
    """A group whose blocks have small scales of their own. super_blocks.py has the bytes."""

    scale_bits: int
    scales: Literal["unsigned", "signed", "odd", "e4m3"] = "unsigned"  # how those are coded
    parts: int = 1  # of a block, each with a scale
    divisor: int = 1  # of every weight; a power of two
    # With a grid, each index picks the sizes of so many columns.
    grid_columns: int = 0
    index_bits: int = 8
    has_parity: bool = False  # every eighth sign follows from the seven before
    deltas: int = 0  # bits of a block that stand for all its signs

    @property
    def indices(self) -> int:
        """Of one block."""
        return BLOCK_COLUMNS // self.grid_columns if self.grid_columns else 0


@dataclass(frozen=True)
class WeightFormat:
    """With a `group_size`, each group of columns has a scale, and perhaps an offset, beside its codes."""

    name: str
    bits: int
    group_size: int | None = None
    group_bytes: int = SCALE_BYTES
    # A code is an integer, unless it picks one of `levels` or is a float with `exponent_bits`.
    has_minimum: bool = False
    levels: tuple[float, ...] = ()
    exponent_bits: int = 0
    has_byte_scales: bool = False  # a group is two blocks, each with a float32's exponent as its scale
    super_block: SuperBlock | None = None
    is_rotated: bool = False  # each group holds its weights' Hadamard transform; see rotation.py

    @property
    def is_integer(self) -> bool:
        return self.group_size is not None and not (self.levels or self.exponent_bits or self.super_block)

    @property
    def is_only_stored(self) -> bool:
        """Other tools make it, and its groups keep their size."""
        return self.has_byte_scales or self.super_block is not None

    @property
    def grid_columns(self) -> int:
        return self.super_block.grid_columns if self.super_block else 0

    @property
    def field_bits(self) -> int:
        """What a super-block's header holds for each of its blocks."""
        assert self.group_size is not None
        steps = SCALE_BYTES * (1 + self.has_minimum)
        return 8 * (self.group_bytes - steps) * BLOCK_COLUMNS // self.group_size

    @property
    def fits_bytes(self) -> bool:
        """Whether its levels are small integers, but for a factor."""
        return self.is_integer or self.is_only_stored

    def in_groups_of(self, size: int | None) -> "WeightFormat":
        if not (size and self.group_size) or self.is_only_stored:
            return self
        return replace(self, group_size=max(size, _LEAST_ROTATED_GROUP) if self.is_rotated else size)

    def at_width(self, columns: int) -> "WeightFormat":
        """A rotated format takes its smaller groups where the larger ones would need padding."""
        return (
            self.in_groups_of(_LEAST_ROTATED_GROUP) if self.is_rotated and columns % GROUP_SIZES[-1] else self
        )

    def row_bytes(self, columns: int) -> int:
        return self.matrix_bytes(1, columns)

    def matrix_bytes(self, rows: int, columns: int) -> int:
        if self.group_size is None:
            return rows * columns * self.bits // 8
        return (
            rows * ceil_div(columns, self.group_size) * (self.group_size * self.bits // 8 + self.group_bytes)
        )


def plane_widths(bits: int) -> tuple[int, ...]:
    """A code whose width does not divide a byte is stored as its low bits and its high bits."""
    low = 1 << bits.bit_length() - 1
    return (low,) if low == bits else (low, bits - low)


SYM_INT4 = WeightFormat("sym_int4", 4, 32)
SYM_INT8 = WeightFormat("sym_int8", 8, 32)
MXFP4 = WeightFormat("mxfp4", 4, 2 * BLOCK_COLUMNS, levels=levels.E2M1, has_byte_scales=True)
FORMATS = {
    format.name: format
    for format in (
        *(
            WeightFormat(f"rot{bits}", bits, GROUP_SIZES[-1], levels=levels.rotated(bits), is_rotated=True)
            for bits in (3, 4, 5, 6)
        ),
        SYM_INT4,
        WeightFormat("asym_int4", 4, 32, 2 * SCALE_BYTES, has_minimum=True),
        WeightFormat("sym_int5", 5, 32),
        WeightFormat("asym_int5", 5, 32, 2 * SCALE_BYTES, has_minimum=True),
        SYM_INT8,
        WeightFormat("nf3", 3, 64, levels=levels.NF3),
        WeightFormat("nf4", 4, 64, levels=levels.NF4),
        WeightFormat("fp4", 4, 64, levels=levels.FP4),
        WeightFormat("fp6", 6, 64, exponent_bits=2),
        WeightFormat("fp8_e5m2", 8, 64, exponent_bits=5),
        WeightFormat("fp8_e4m3", 8, 64, exponent_bits=4),
        WeightFormat("float16", 16),
        WeightFormat("bfloat16", 16),
        WeightFormat("float32", 32),
    )
}


ROT4 = FORMATS["rot4"]


def vocabulary_format(layers: WeightFormat) -> WeightFormat:
    """Errors in the head reach the logits undamped, so it keeps 8 bits."""
    if layers.is_rotated:
        return SYM_INT8.in_groups_of(_LEAST_ROTATED_GROUP)
    return layers if layers.group_size is None else SYM_INT8


class ChosenFormat(NamedTuple):
    layer: int
    weight: str
    name: str


@dataclass(frozen=True)
class Precision:
    layers: WeightFormat
    vocabulary: WeightFormat  # of the embedding, and of the output head unless that has its own
    dtype: str  # of the matrices that stay in floats, and of a GPU's activations
    kv_dtype: str
    head: WeightFormat | None = None
    method: str | None = None  # by which another tool quantized the checkpoint
    per_layer_embedding: WeightFormat | None = None  # None: `vocabulary`
    rest: WeightFormat | None = None  # of the layers' matrices that it left in floats; None: `dtype`
    chosen: tuple[ChosenFormat, ...] = ()  # by `auto`, in place of `layers` or `rest`

    @property
    def name(self) -> str:
        return self.method or (AUTO if self.chosen else self.layers.name)

    @cached_property
    def chosen_by_layer(self) -> dict[int, tuple[tuple[str, WeightFormat], ...]]:
        found: dict[int, tuple[tuple[str, WeightFormat], ...]] = {}
        size = (self.rest or self.layers).group_size
        for layer, weight, name in self.chosen:
            format = FORMATS[name].in_groups_of(size if FORMATS[name].is_rotated else None)
            found[layer] = (*found.get(layer, ()), (weight, format))
        return found

    @property
    def has_rotated(self) -> bool:
        return (self.rest or self.layers).is_rotated


@dataclass(frozen=True)
class StoredFormats:
    """Of a checkpoint that is quantized already."""

    layers: WeightFormat  # the commonest; each layer has its own schemes
    head: WeightFormat | None = None  # None: floats, or another tool's tied head
    method: str = OUR_METHOD
    embedding: WeightFormat | None = None  # None: floats, or in one of ours the usual
    converted: tuple[str, ...] = ()  # the head and the embedding, as `Scheme.conversion` words it
    has_float_head: bool = False  # of its own, beside a low-bit embedding
    also_called: tuple[str, ...] = ()  # by --quantization
    per_layer_embedding: WeightFormat | None = None  # of another tool's; None: floats

    @property
    def is_ours(self) -> bool:
        return self.method == OUR_METHOD

    @property
    def is_only_experts(self) -> bool:
        """Then the rest is most of what a token reads, and may be quantized while loading."""
        return self.method == MXFP4.name

    @property
    def name(self) -> str:
        return self.layers.name if self.is_ours else self.method


@dataclass(frozen=True)
class RequestedPrecision:
    """What the user asked for; None is left to `resolve`."""

    low_bit: str | None = None
    dtype: str | None = None
    kv_dtype: str | None = None
    group_size: int | None = None
    # For keys and values float16 has three more bits of precision than bfloat16, at the same size.
    low_bit_dtype: str = "float16"
    chosen: tuple[ChosenFormat, ...] = ()  # if `low_bit` is `auto`
    # Of a calibrated model: the matrices with more bits than `low_bit`, and the tables' format.
    raised: tuple[ChosenFormat, ...] = ()
    vocabulary: str | None = None

    def resolve(self, checkpoint_dtype: str, stored: StoredFormats | None = None) -> Precision:
        if self.low_bit == AUTO:  # a quantized checkpoint keeps its values
            has_floats = stored is None or stored.is_only_experts
            usual = replace(self, low_bit=ROT4.name if has_floats else None).resolve(checkpoint_dtype, stored)
            return replace(usual, chosen=self.chosen)
        dtype = self.dtype or checkpoint_dtype
        if stored is None:
            usual = self._around(FORMATS[self.low_bit or dtype].in_groups_of(self.group_size))
            vocabulary = FORMATS[self.vocabulary] if self.vocabulary else usual.vocabulary
            return replace(usual, vocabulary=vocabulary, chosen=self.raised)
        name, size = stored.name, stored.layers.group_size
        if stored.is_only_experts and self.low_bit not in (None, name):
            rest = replace(self, dtype=dtype).resolve(checkpoint_dtype)
            return replace(rest, layers=stored.layers, method=name, rest=rest.layers)
        # ipex-llm's command lines name asym_int4 for any GPTQ or AWQ checkpoint.
        is_ipex_name = self.low_bit == "asym_int4" and name in ("gptq", "awq") and stored.layers.bits == 4
        if not (self.low_bit in (None, name) or is_ipex_name) or self.group_size not in (None, size):
            raise InputError(
                f"This checkpoint is already quantized ({name}). "
                "Leave out --load-in-low-bit and --group-size, or use its float original."
            )
        if not stored.is_ours:
            vocabulary = stored.embedding or FORMATS[dtype]
            head = stored.head or (FORMATS[dtype] if stored.has_float_head else None)
            per_layer = stored.per_layer_embedding or FORMATS[dtype]
            return Precision(stored.layers, vocabulary, dtype, self.kv_dtype or dtype, head, name, per_layer)
        usual = self._around(stored.layers)
        usual = replace(usual, vocabulary=stored.embedding or usual.vocabulary)
        if stored.head is None:
            return replace(usual, vocabulary=FORMATS[usual.dtype])
        return usual if stored.head == usual.vocabulary else replace(usual, head=stored.head)

    def _around(self, layers: WeightFormat) -> Precision:
        if layers.group_size is None:
            return Precision(layers, layers, layers.name, self.kv_dtype or self.dtype or layers.name)
        dtype = self.dtype or self.low_bit_dtype
        return Precision(layers, vocabulary_format(layers), dtype, self.kv_dtype or dtype)
