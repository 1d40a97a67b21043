"""The Triton kernels on a GPU."""

from torch import Tensor

from xpu_llm.backends.gpu.memory import HostView
from xpu_llm.backends.triton.ops import Launch, TritonOps
from xpu_llm.backends.triton.options import compiler_options
from xpu_llm.backends.triton.tiles import Tiles


class CompiledOps(TritonOps):
    def __init__(self, view: HostView, tiles: Tiles) -> None:
        self.tiles = tiles
        self._view = view

    def bound(self, count: Tensor) -> int:
        return self._view.bound(count)

    def launch(self, launch: Launch) -> None:
        options = compiler_options(launch.warps, self.tiles.threads_per_warp)
        launch.kernel[launch.grid](*launch.operands, **launch.constants, **options)
