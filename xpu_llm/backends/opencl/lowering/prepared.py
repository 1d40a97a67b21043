"""A product's input in the scratch, as kernels/prepared.h lays it out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.backends.opencl.lowering.launch import Argument, Defines, Launch, Scaled, Span, launch
from xpu_llm.backends.opencl.tensor import same_view
from xpu_llm.backends.opencl.traits import (
    ROUNDED_BLOCK_BYTES,
    multiplies_bytes,
    padded_columns,
    prepared_bytes,
)
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.trials import Size
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import BLOCK_COLUMNS

_ITEMS = 64
_ROTATED_ITEM_COLUMNS = 8


@dataclass(frozen=True)
class Prepared:
    start: Span
    rows: int
    weight: Matrix  # that will multiply it
    dtype: torch.dtype  # of the floats that it is made from
    tile: int

    @classmethod
    def for_product(
        cls, weight: Matrix, dtype: torch.dtype, size: Size, rows: int, start: Span
    ) -> "Prepared":
        return cls(start, rows, weight, dtype, 1 if size.least <= 2 else 8)

    @property
    def is_rounded(self) -> bool:
        return multiplies_bytes(self.weight.format)

    @property
    def columns(self) -> int:
        return padded_columns(self.weight.format, self.weight.columns)

    @property
    def size_bytes(self) -> int:
        block_bytes = ROUNDED_BLOCK_BYTES if self.is_rounded else BLOCK_COLUMNS * self.dtype.itemsize
        return prepared_bytes(self.rows, self.columns, block_bytes)

    def arguments(self, prefix: str) -> dict[str, Argument]:
        blocks, (memory, first, _) = prepared_bytes(self.rows, self.columns, 1), self.start
        offsets = {"blocks": 0, "scales": BLOCK_COLUMNS * blocks, "sums": (BLOCK_COLUMNS + 4) * blocks}
        return {f"{prefix}_{name}": Span(memory, first + offset) for name, offset in offsets.items()}


def share_input(a: Matrix, b: Matrix) -> bool:
    """Whether the same floats are prepared in the same way for both."""
    if a.column_scales is None or b.column_scales is None:
        return a.column_scales is b.column_scales and multiplies_bytes(a.format) == multiplies_bytes(b.format)
    return a.format == b.format and same_view(a.column_scales, b.column_scales)


def preparing(following: Prepared | None) -> tuple[Defines, dict[str, Argument]]:
    """What tells a kernel to prepare its result."""
    if following is None:
        return {}, {}
    format, arguments = following.weight.format, following.arguments("next") | {"next_tile": following.tile}
    if not format.is_rotated:
        return {"ROUNDS": following.is_rounded}, arguments
    arguments |= {"next_column_scales": following.weight.column_scales, "next_zero": -format.levels[0]}
    return {"NEXT_GROUP": format.group_size}, arguments


def prepare(count: Tensor, x: Tensor, to: Prepared, places: Span | None = None, copies: int = 1) -> Launch:
    defines, arguments = preparing(to)
    item_columns = _ROTATED_ITEM_COLUMNS if to.weight.format.is_rotated else BLOCK_COLUMNS
    groups = Scaled(count, copies), ceil_div(to.columns, _ITEMS * item_columns), 1
    arguments |= {"x": x, "columns": to.weight.columns, "places": places, "copies": copies}
    return launch("rowwise.cl", "prepare", groups, _ITEMS, defines, arguments)
