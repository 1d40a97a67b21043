"""The default ops over the GPU kernels' weights: what is left when nothing else works there."""

from torch import Tensor

from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.torch_ops import SLICE_ELEMENTS, HostView, TorchOps, finish_matmul, slices
from xpu_llm.backends.triton.packing import PlaneLayout, planes


class PlaneOps(PlaneLayout, TorchOps):
    def __init__(self, view: HostView) -> None:
        self.view = view

    def linear(
        self,
        count: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        scratch: Tensor,
        out: Tensor,
        accumulate: bool = False,
    ) -> None:
        """Low-bit weights are expanded into the scratch, a strip of rows at a time."""
        values, _, scales, _ = planes(weight)
        room = scratch.nbytes // x.itemsize if scales is not None else SLICE_ELEMENTS
        if scales is None and values.dtype == x.dtype:
            room = values.numel()
        for strip in slices(weight.rows, weight.columns, room):
            if scales is None:
                expanded = values[strip].to(x.dtype)
            else:
                height = strip.stop - strip.start
                expanded = scratch[: height * weight.columns * x.itemsize].view(x.dtype).view(height, -1)
                for rows in slices(height, weight.columns):
                    within = slice(strip.start + rows.start, strip.start + rows.stop)
                    expanded[rows] = self.expand(weight, within)
            for tokens in slices(min(self.view.bound(count), len(x)), len(expanded), 2 * SLICE_ELEMENTS):
                product = x[tokens] @ expanded.T
                finish_matmul(product, None if bias is None else bias[strip], out[tokens, strip], accumulate)
