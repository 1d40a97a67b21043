"""A weight as the engine holds it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.quant.formats import WeightFormat

EXPERT_ROW_MULTIPLE = 32  # so that each expert starts where a panel of the CPU's layout does
_SLAB_ROW_MULTIPLE = EXPERT_ROW_MULTIPLE


@dataclass(frozen=True)
class Weight:
    """A matrix, or without `format` a float32 vector. Its `parts` are stacked, each with its row count."""

    name: str
    parts: dict[str, int]
    columns: int = 1
    format: WeightFormat | None = None
    layer: int | None = None
    experts: int = 0  # if any, the matrix has each one's rows in turn
    heads: int = 0  # likewise
    has_own_inputs: bool = False  # for each expert
    expert_bytes: int = 0  # of one in the larger of the experts' two matrices, which are cut alike
    share_read: float = 1  # by one token
    stays_float: bool = False  # too small and too sensitive to quantize
    # Parts that differ in format or in the order of their columns cannot be stacked: each is a piece.
    piece_of: "Weight | None" = None
    is_permuted: bool = False  # then its `order_name` has, for each of its columns, that of the input
    constant: float | None = None  # fills a vector that no checkpoint stores
    cpu_rows: int = 0  # its last so many are offloaded

    @property
    def stack(self) -> "Weight":
        return self.piece_of or self

    @property
    def stack_name(self) -> str:
        return replace(self.stack, layer=self.layer).buffer_name

    @property
    def is_rotated(self) -> bool:
        return self.format is not None and self.format.is_rotated

    @property
    def column_scale_rows(self) -> int:
        return self.experts if self.has_own_inputs else 1

    def column_scales_name(self, on_cpu: bool = False) -> str:
        """Where some rows are offloaded, both memories have all the scales."""
        return f"{self.buffer_name}_column_scales{'.cpu' if on_cpu else ''}"

    @property
    def first_row(self) -> int:
        """In the stack."""
        return rows_before(self.stack.parts, next(iter(self.parts)))

    @property
    def order_name(self) -> str:
        return f"{self.buffer_name}_order"

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def expert_stride(self) -> int:
        return round_up(self.rows, EXPERT_ROW_MULTIPLE)

    @property
    def held_rows(self) -> int:
        return (self.experts or self.heads) * self.expert_stride or self.rows

    @property
    def buffer_name(self) -> str:
        return self.name if self.layer is None else layer_buffer_name(self.layer, self.name)

    @property
    def cpu_name(self) -> str:
        """Of the buffer with a matrix's offloaded rows, or with the CPU's copy of the experts' biases."""
        return f"{self.buffer_name}.cpu"

    def slabs(self, most_bytes: int | None) -> dict[str, range]:
        """The device's buffers that hold a matrix, each with its rows. An expert is never cut."""
        assert self.format is not None
        if not (rows := self.held_rows - self.cpu_rows):
            return {}
        unit = self.expert_stride if self.experts else _SLAB_ROW_MULTIPLE
        units = ceil_div(rows, unit)
        unit_bytes = self.expert_bytes or self.format.matrix_bytes(unit, self.columns)
        if most_bytes is None or self.stays_float or units * unit_bytes <= most_bytes:
            return {self.buffer_name: range(rows)}
        count = ceil_div(units, max(1, most_bytes // unit_bytes))
        step = unit * ceil_div(units, count)  # alike, so that they share kernels
        return {
            f"{self.buffer_name}.{index}": range(first, min(first + step, rows))
            for index, first in enumerate(range(0, rows, step))
        }


def rows_before(parts: dict[str, int], part: str) -> int:
    return sum(list(parts.values())[: list(parts).index(part)])


def layer_buffer_name(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def vector_weight(name: str, length: int) -> Weight:
    return Weight(name, {name: length})


def constant_weight(name: str, length: int, value: float = 1) -> Weight:
    return Weight(name, {name: length}, constant=value)


def linear_weights(
    name: str, parts: dict[str, int], columns: int, format: WeightFormat, bias: bool
) -> Iterator[Weight]:
    yield Weight(name, parts, columns, format)
    if bias:
        yield Weight(f"{name}_bias", {f"{part}_bias": rows for part, rows in parts.items()})
