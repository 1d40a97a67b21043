"""A mixture of experts, perhaps with a shared one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DTYPE_BYTES
from xpu_llm.layers.cuts import ColumnCuts, RowCuts, share
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer, Traits
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.formats import WeightFormat

if TYPE_CHECKING:
    from xpu_llm.backends.ops import Matrix


@dataclass(frozen=True)
class MoE(LayerKind):
    count: int
    held: int  # by one rank
    active: int
    width: int
    shared_width: int = 0
    renormalizes: bool = True  # whether the chosen experts' probabilities are made to sum to 1
    first_held: int = field(default=0, compare=False)  # ranks that differ only in this have one shape

    ops = ("linear", "experts", "gated_activation")

    @property
    def held_range(self) -> range:
        return range(self.first_held, self.first_held + self.held)

    @property
    def scores(self) -> int:
        """What the router gives for a token: one for each expert, then one for the shared expert."""
        return self.count + bool(self.shared_width)

    @property
    def operand_sizes(self) -> tuple[int, int]:
        return 2 * max(self.width, self.shared_width), 0

    @property
    def label(self) -> str:
        return f"{self.active} of {self.count}" + (f" from {self.first_held}" if self.first_held else "")

    @property
    def _shared(self) -> MLP:
        return MLP(self.shared_width, prefix="shared_")

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        scores = {"router": self.count} | ({"shared_router": 1} if self.shared_width else {})
        yield Weight("router", scores, hidden, floats, stays_float=True)
        share_read = self.active / self.count
        for weight in MLP(self.width if self.held else 0, prefix="expert_").weights(hidden, format, floats):
            yield replace(weight, name=f"experts_{weight.name}", experts=self.held, share_read=share_read)
        yield from self._shared.weights(hidden, format, floats)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        (shared, rows, columns) = self._shared.shard(ranks, place, format)
        held = share(self.count, ranks, place)
        return replace(self, held=len(held), first_held=held.start, shared_width=shared.width), rows, columns

    def buffers(self) -> dict[str, StepBuffer]:
        return self._shared.buffers() | {"scores": StepBuffer(self.scores, "float32")}

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        """The same for every routing, since each token goes to as many experts."""
        return traits.experts_scratch_bytes(self, hidden, limits.max_num_batched_tokens, DTYPE_BYTES[dtype])

    def calibration_floats(self, hidden: int, sequences: int, length: int) -> int:
        return sequences * length * (hidden + self.count + 3 * self.active) + 4 * length * self.width

    def forward(self, context: Context, post_norm: str | None) -> None:
        assert post_norm is None, "experts add straight to the hidden states"
        *_, scores = context.buffers(self)
        context.linear("router", context.normed, scores)
        if not context.is_first_rank:
            context.clear(context.hidden)
        cpu_experts = context.cpu_experts if context.shard.layers[context.layer].cpu_experts else None
        if cpu_experts:
            cpu_experts.hand_over(context)
        for some, gate_up, down in self.slabs(context, on_cpu=False):
            operands = context.count, context.normed, scores, some, context.activation
            context.ops.experts(*operands, gate_up, down, context.scratch, context.hidden)
        if self.shared_width:
            mixed = self._shared.activate(context)
            context.ops.gated_activation(context.count, scores[:, -1:], mixed, "sigmoid", mixed)
            context.linear("down", mixed, context.hidden, accumulate=True)
        if cpu_experts:
            cpu_experts.add_results(context)
        context.all_reduce(context.hidden)

    def slabs(self, context: Context, on_cpu: bool) -> Iterator[tuple[Self, "Matrix", "Matrix"]]:
        """Runs of its experts, each with its two matrices."""
        if not self.held:
            return
        ups, downs = context.slabs("experts_gate_up"), context.slabs("experts_down")
        stride = ups[-1].rows.stop // self.held
        for up, down in zip(ups, downs, strict=True):
            if up.is_on_cpu == on_cpu:
                first, held = self.first_held + up.rows.start // stride, len(up.rows) // stride
                yield replace(self, first_held=first, held=held), up.matrix, down.matrix
