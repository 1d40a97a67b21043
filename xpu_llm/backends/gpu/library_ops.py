"""Single ops on the tuned kernels of oneDNN, torch and IPEX. For the others they are plain torch."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from xpu_llm.backends.gpu.plane_ops import PlaneOps
from xpu_llm.backends.ops import Batch, Matrix
from xpu_llm.backends.torch_ops import HostView, finish_matmul, slices
from xpu_llm.backends.triton.packing import planes
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import Activation

_MATMUL_ELEMENTS = 1 << 23
INT4_ZERO_POINT = 8


class OneDnnInt4(PlaneOps):
    """The one way to the A-series' matrix unit with 4-bit weights."""

    def __init__(self, view: HostView, zero_points: Tensor) -> None:
        super().__init__(view)
        self._zero_points = zero_points

    @staticmethod
    def takes(x: Tensor, weight: Matrix) -> bool:
        """torch checks neither the columns nor that the scales have the activations' type."""
        name, group_size = weight.format.name, weight.format.group_size or 1
        return name == "sym_int4" and x.dtype == torch.float16 and weight.columns % group_size == 0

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
        words, _, scales, _ = planes(weight)
        assert scales is not None
        assert weight.format.group_size is not None
        zeros = self._zero_points[: scales.numel()].view(scales.shape)
        for tokens in slices(self.view.bound(count), weight.rows, _MATMUL_ELEMENTS):
            product = torch._weight_int4pack_mm_with_scales_and_zeros(
                x[tokens], words, weight.format.group_size, scales, zeros
            )
            finish_matmul(product, bias, out[tokens], accumulate)


class FusedAttention(PlaneOps):
    """Prompts on torch's fused attention, and decoding sequences on our own kernel if there is one."""

    attention_elements = 1 << 24  # only a mask is that large, and its heads share it

    def __init__(self, view: HostView, decoding: Callable[..., None] | None) -> None:
        super().__init__(view)
        self._decoding = decoding

    def attention(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        if self._decoding is not None:
            self._decoding(batch, spec, block_size, qkv, cache, scratch, out, sinks)
        for sequence, tokens in self.sequences(batch):
            if self._decoding is None or tokens.stop - tokens.start > 1:
                self.attend_sequence(batch, sequence, tokens, spec, block_size, qkv, cache, out, sinks)

    def attend(
        self,
        spec: Attention,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        if spec.score_cap is not None or sinks is not None:
            return super().attend(spec, queries, keys, values, visible, sinks)
        keys, values = (t.expand(1, len(queries), *t.shape) for t in (keys, values))
        # Not EFFICIENT_ATTENTION: on XPU that is the unfused one, which holds every score
        # (intel/torch-xpu-ops#2390). OVERRIDEABLE is oneDNN's.
        with sdpa_kernel([SDPBackend.OVERRIDEABLE, SDPBackend.FLASH_ATTENTION]):
            return torch.nn.functional.scaled_dot_product_attention(
                queries.contiguous()[None], keys, values, visible, scale=spec.score_scale
            )[0]


class Ipex(PlaneOps):
    """Import it only if `spec.torch_build.ipex_is_usable` says so: a mismatched IPEX ends the process."""

    def __init__(self, view: HostView) -> None:
        super().__init__(view)
        self._functional = import_module("intel_extension_for_pytorch").llm.functional

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            normed = self._functional.rms_norm(x[rows].reshape(-1, len(weight)), weight.to(x.dtype), epsilon)
            finish_matmul(normed.view(-1, x.shape[1]), None, out[rows], accumulate)

    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        if activation != "silu" or gate.shape != up.shape:
            return super().gated_activation(count, gate, up, activation, out)
        for rows in slices(self.view.bound(count), 2 * up.shape[1]):
            out[rows] = self._functional.silu_mul(gate[rows].contiguous(), up[rows].contiguous())
