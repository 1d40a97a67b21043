"""All the ops on the Triton kernels, one by one or fused with their neighbours."""

from collections.abc import Sequence

from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.triton.attention_ops import AttentionOps
from xpu_llm.backends.triton.expert_ops import ExpertOps
from xpu_llm.backends.triton.kernels import prepare
from xpu_llm.backends.triton.low_rank_ops import LowRankOps
from xpu_llm.backends.triton.recurrent_ops import RecurrentOps
from xpu_llm.backends.triton.row_ops import RowOps, gating
from xpu_llm.backends.triton.sampling_ops import SamplingOps


class TritonOps(RowOps, ExpertOps, LowRankOps, AttentionOps, RecurrentOps, SamplingOps):
    def run_together(self, calls: Sequence[Call]) -> None:
        """Gives the bits that the calls give one by one, in fewer launches that may overlap."""
        self.overlaps, is_prepared = self.tiles.overlaps, False
        try:
            for call, following in zip(calls, [*calls[1:], None], strict=True):
                if is_prepared:
                    self.linear(**call.operands, is_prepared=True)
                    is_prepared = False
                elif not (is_prepared := following is not None and self._run_and_prepare(call, following)):
                    call.run(self)
        finally:
            self.overlaps = False

    def _run_and_prepare(self, call: Call, product: Call) -> bool:
        """If one kernel can compute the call and prepare its result for that product."""
        own, count = call.operands, call.count
        if call.op not in ("norm", "gated_activation") or product.op != "linear":
            return False
        x, weight, scratch = (product.operands[name] for name in ("x", "weight", "scratch"))
        prepared = self._linear_input(count, x, weight, scratch)
        if prepared is None or product.count is not count or not _is_same(own["out"], x):
            return False
        rows = len(prepared.values)
        if call.op == "gated_activation":
            operands = count, own["gate"], own["up"], x
            constants = gating(own["gate"], own["up"], own["activation"])
            self._prepare(prepare.activate_and_prepare, rows, operands, weight, prepared, None, **constants)
            return True
        if own["accumulate"] or len(own["weight"]) < x.shape[1] or _is_same(own["x"], x):
            return False
        tile = self.tiles.for_norm(x.shape[1])  # the norm's own, so that its sum has the same order
        constants = {"EPSILON": own["epsilon"], "X_STRIDE": own["x"].stride(0), "NORM_TILE": tile.columns}
        operands = count, own["x"], own["weight"], x
        self._prepare(prepare.norm_and_prepare, rows, operands, weight, prepared, tile.warps, **constants)
        return True


def _is_same(a: Tensor, b: Tensor) -> bool:
    """By their storage, since tensors without memory have no address."""
    places = [(t.untyped_storage(), t.storage_offset(), t.shape, t.stride()) for t in (a, b)]
    return places[0] == places[1]
