"""The GPU kernels on the CPU, in Triton's interpreter. It is for checking them, and very slow."""

from ctypes import c_int64

import numpy as np

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.triton.launcher import Launch
from xpu_llm.backends.triton.ops import TritonOps
from xpu_llm.backends.triton.tiles import INTERPRETER, Tiles
from xpu_llm.backends.triton.traits import INTERPRETED


class InterpretedBackend(TritonOps, Backend):
    traits = INTERPRETED
    description = "the GPU kernels in Triton's interpreter"

    def __init__(self, threads: int, progress: c_int64, tiles: Tiles = INTERPRETER) -> None:
        self.progress = progress
        self.tiles = tiles

    def launch(self, launch: Launch) -> None:
        with np.errstate(all="ignore"):  # as on a device, lanes that are masked out compute anything
            launch.kernel[launch.grid](*launch.operands, **launch.constants)
        self.progress.value += 1
