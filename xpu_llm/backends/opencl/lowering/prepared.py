"""A product's input in the scratch, as kernels/prepared.h lays it out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xpu_llm.backends.opencl.lowering.launch import Argument, Defines, Launch, Scaled, Span, launch
from xpu_llm.backends.opencl.traits import ROUNDED_BLOCK_BYTES, prepared_bytes
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.trials import Size
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import BLOCK_COLUMNS

_ITEMS = 64


@dataclass(frozen=True)
class Prepared:
    start: Span
    rows: int
    columns: int
    is_rounded: bool
    dtype: torch.dtype  # of the floats that it is made from
    tile: int

    @classmethod
    def for_product(
        cls, weight: Matrix, dtype: torch.dtype, size: Size, rows: int, start: Span
    ) -> "Prepared":
        return cls(start, rows, weight.columns, weight.format.fits_bytes, dtype, 1 if size.least <= 2 else 8)

    @property
    def size_bytes(self) -> int:
        block_bytes = ROUNDED_BLOCK_BYTES if self.is_rounded else BLOCK_COLUMNS * self.dtype.itemsize
        return prepared_bytes(self.rows, self.columns, block_bytes)

    def arguments(self, prefix: str) -> dict[str, Argument]:
        blocks, (memory, first, _) = prepared_bytes(self.rows, self.columns, 1), self.start
        offsets = {"blocks": 0, "scales": BLOCK_COLUMNS * blocks, "sums": (BLOCK_COLUMNS + 4) * blocks}
        return {f"{prefix}_{name}": Span(memory, first + offset) for name, offset in offsets.items()}


def preparing(following: Prepared | None) -> tuple[Defines, dict[str, Argument]]:
    """What tells a kernel to prepare its result."""
    if following is None:
        return {}, {}
    return {"ROUNDS": following.is_rounded}, following.arguments("next") | {"next_tile": following.tile}


def prepare(count: Tensor, x: Tensor, to: Prepared, places: Span | None = None, copies: int = 1) -> Launch:
    defines, arguments = preparing(to)
    groups = Scaled(count, copies), ceil_div(to.columns, _ITEMS * BLOCK_COLUMNS), 1
    arguments |= {"x": x, "columns": to.columns, "places": places, "copies": copies}
    return launch("rowwise.cl", "prepare", groups, _ITEMS, defines, arguments)
