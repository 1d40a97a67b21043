"""Gemma 4's mixture: experts beside a dense network, each between norms of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from xpu_llm.layers.kind import Context, StepBuffer, TokenRows
from xpu_llm.layers.moe import MoE
from xpu_llm.layers.weight import Weight, constant_weight, vector_weight
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class ParallelMoE(MoE):
    """The dense network is the shared expert."""

    hidden: int = 0

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        yield from super().weights(hidden, format, floats)
        for name in ("router_norm", "experts_norm", "shared_post_norm", "experts_post_norm"):
            yield vector_weight(name, hidden)
        yield constant_weight("zero", 1, 0)

    def buffers(self) -> dict[str, StepBuffer]:
        return dict.fromkeys(("routed", "summed"), StepBuffer(self.hidden)) | super().buffers()

    def results(self, context: Context) -> TokenRows:
        return context.buffers(self)[0]

    def forward(self, context: Context, post_norm: str | None) -> None:
        assert post_norm is not None
        routed, summed, *_ = context.buffers(self)
        if self.shared_width:
            context.linear("down", self._shared.activate(context), summed)
        else:
            context.clear(summed)
        context.all_reduce(summed)
        context.norm("shared_post_norm", summed, summed)
        context.norm("router_norm", context.hidden, context.normed)
        scores = self._score(context)
        context.norm("experts_norm", context.hidden, context.normed)
        context.ops.scale(context.count, context.hidden, context.tensor("zero"), routed)  # without the host
        self._add_experts(context, scores)
        context.norm("experts_post_norm", routed, summed, accumulate=True)
        context.norm(post_norm, summed, context.hidden, accumulate=True)
