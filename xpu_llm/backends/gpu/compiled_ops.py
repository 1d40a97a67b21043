"""The Triton kernels on a GPU."""

from contextlib import nullcontext
from ctypes import c_int64

from xpu_llm.backends.selfcheck.autotune_cache import compiling
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.launcher import Launch
from xpu_llm.backends.triton.ops import TritonOps
from xpu_llm.backends.triton.options import compiler_options
from xpu_llm.backends.triton.tiles import Tiles


class CompiledOps(TritonOps):
    def __init__(self, view: HostView, tiles: Tiles, progress: c_int64) -> None:
        self.view, self.tiles, self.progress = view, tiles, progress
        self._built: set[tuple[object, ...]] = set()

    def launch(self, launch: Launch) -> None:
        """The first of its kind compiles. None waits for the kernel, so a hang cannot pass for that."""
        options = compiler_options(launch.threads, self.overlaps)
        kind = id(launch.kernel), *launch.constants.values()
        with nullcontext() if kind in self._built else compiling(self.progress):
            launch.kernel[launch.grid](*launch.operands, **launch.constants, **options)
        self._built.add(kind)
