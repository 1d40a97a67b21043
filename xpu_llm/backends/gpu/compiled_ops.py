"""The Triton kernels on a GPU."""

from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.ops import Launch, TritonOps
from xpu_llm.backends.triton.options import compiler_options
from xpu_llm.backends.triton.tiles import Tiles


class CompiledOps(TritonOps):
    def __init__(self, view: HostView, tiles: Tiles) -> None:
        self.view, self.tiles = view, tiles

    def launch(self, launch: Launch) -> None:
        options = compiler_options(launch.warps, self.tiles.threads_per_warp)
        launch.kernel[launch.grid](*launch.operands, **launch.constants, **options)
