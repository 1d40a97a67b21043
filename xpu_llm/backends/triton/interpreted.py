"""The GPU kernels on the CPU, in Triton's interpreter. It is for checking them, and very slow."""

from collections.abc import Sequence
from ctypes import c_int64

import numpy as np
from torch import Tensor

from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.interface import Backend, BlockCopies, Matrix
from xpu_llm.backends.plain_cache import copy_plain_blocks
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.ops import Launch, TritonOps
from xpu_llm.backends.triton.tiles import INTERPRETER, Tiles
from xpu_llm.backends.triton.traits import INTERPRETED
from xpu_llm.memory.buffer import Buffer


class InterpretedBackend(TritonOps, Backend):
    traits = INTERPRETED
    description = "the GPU kernels in Triton's interpreter"

    def __init__(self, threads: int, progress: c_int64, tiles: Tiles = INTERPRETER) -> None:
        self.progress = progress
        self.tiles = tiles

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        return allocate_on_host(buffers, self.traits, self.progress)

    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        packing.pack(matrix, first_row, encoded)

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        return packing.unpack(matrix, rows)

    def finish_loading(self) -> None:
        pass

    def bound(self, count: Tensor) -> int:
        return int(count)

    def launch(self, launch: Launch) -> None:
        with np.errstate(all="ignore"):  # as on a device, lanes that are masked out compute anything
            launch.kernel[launch.grid](*launch.operands, **launch.constants)
        self.progress.value += 1

    def copy_blocks(self, copies: BlockCopies, block_size: int, source: Tensor, target: Tensor) -> None:
        copy_plain_blocks(copies, block_size, source, target, self.progress)
