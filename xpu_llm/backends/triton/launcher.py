"""What all the ops need to start their kernels. A subclass says how one starts."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.ops import Batch, StateBatch
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.backends.triton.options import Threads
from xpu_llm.backends.triton.packing import PlaneLayout
from xpu_llm.backends.triton.tiles import Tiles, covering
from xpu_llm.base.sizes import ceil_div, round_up

_SCRATCH_ALIGNMENT_BYTES = 64

Constant = int | float | str | None


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    threads: Threads
    operands: tuple[Tensor | int | None, ...]
    constants: dict[str, Constant]


class Launcher(PlaneLayout, TorchOps):
    tiles: Tiles
    overlaps = False  # see kernels/overlap.py

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    def _sequences(self, batch: Batch | StateBatch) -> int:
        return min(self.view.bound(batch.sequence_count), len(batch.query_starts) - 1)

    def _run_in_tiles(self, kernel: Any, operands: tuple[Any, ...], **constants: Constant) -> None:
        """A program for each tile of each row. The count is the first operand, and the output the last."""
        width = operands[-1].shape[1]
        tile = min(self.tiles.row, covering(width))
        grid = (self.view.bound(operands[0]), ceil_div(width, tile))
        self._run(kernel, grid, self.tiles.row_warps, operands, WIDTH=width, TILE=tile, **constants)

    def _run(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        threads: int | Threads,
        operands: tuple[Tensor | int | None, ...],
        **constants: Constant,
    ) -> None:
        """`threads` may be a number of warps."""
        if all(grid):
            own = Threads(threads) if isinstance(threads, int) else threads
            own = own._replace(per_warp=own.per_warp or self.tiles.threads_per_warp)
            self.launch(Launch(kernel, grid, own, operands, constants | {"OVERLAPS": self.overlaps}))


def carve(scratch: Tensor, *arrays: tuple[torch.dtype, int]) -> list[Tensor]:
    views, end = [], 0
    for dtype, elements in arrays:
        start = round_up(end, _SCRATCH_ALIGNMENT_BYTES)
        if scratch.nbytes < (end := start + elements * dtype.itemsize):
            raise ValueError(f"the op needs {end} bytes of scratch and was given {scratch.nbytes}")
        views.append(scratch[start:end].view(dtype))
    return views
