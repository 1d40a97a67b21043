"""A mixture of experts, perhaps with a shared one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Self

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DTYPE_BYTES
from xpu_llm.layers.cuts import ColumnCuts, RowCuts, share
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer, TokenRows, Traits
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.weight import Weight, linear_weights, vector_weight
from xpu_llm.quant.formats import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

    from xpu_llm.backends.ops import Matrix


@dataclass(frozen=True)
class Routing:
    """For a router that does more than take the best of a softmax. `Ops.route` has the steps."""

    uses_softmax: bool = False  # or else a sigmoid
    logit_scale: float = 1
    has_offsets: bool = False
    groups: int = 1
    kept_groups: int = 1
    epsilon: float = 0
    factor: float = 1
    has_scales: bool = False


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), where neither passes the limit."""

    alpha: float
    limit: float


class HeldExperts(NamedTuple):
    """A run of a layer's experts that lies in one slab."""

    spec: "MoE"
    gate_up: "Matrix"
    down: "Matrix"
    biases: "tuple[Tensor, ...]"  # of both matrices, or none

    def add(self, context: Context, scores: TokenRows, out: TokenRows) -> None:
        inputs = context.count, context.normed, scores, self.spec, context.activation
        context.ops.experts(*inputs, self.gate_up, self.down, context.scratch, out, *self.biases)


@dataclass(frozen=True)
class MoE(LayerKind):
    count: int
    held: int  # by one rank
    active: int
    width: int
    shared_width: int = 0
    renormalizes: bool = True  # whether the chosen experts' probabilities are made to sum to 1
    first_held: int = field(default=0, compare=False)  # ranks that differ only in this have one shape
    routing: Routing | None = None
    gates_shared: bool = True  # by a further score of the router
    is_gated: bool = True  # as an MLP is
    bias: bool = False  # in the router and the experts
    swiglu: ClampedSwiglu | None = None
    weighs_inputs: bool = False  # of the experts, instead of their results

    ops = ("linear", "norm", "route", "experts", "gated_activation", "scale")

    @property
    def held_range(self) -> range:
        return range(self.first_held, self.first_held + self.held)

    @property
    def scores(self) -> int:
        """What the router gives for a token: one for each expert, then any for the shared expert."""
        return self.count + bool(self.shared_width and self.gates_shared)

    @property
    def operand_sizes(self) -> tuple[int, int]:
        return 2 * max(self.width, self.shared_width), 0

    @property
    def label(self) -> str:
        return f"{self.active} of {self.count}" + (f" from {self.first_held}" if self.first_held else "")

    @property
    def _shared(self) -> MLP:
        return MLP(self.shared_width, prefix="shared_", is_gated=self.is_gated)

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        scores = {"router": self.count} | ({"shared_router": 1} if self.scores > self.count else {})
        router, *bias = linear_weights("router", scores, hidden, floats, self.bias)
        yield from (replace(router, stays_float=True), *bias)
        if self.routing and self.routing.has_offsets:
            yield vector_weight("router_offsets", self.count)
        if self.routing and self.routing.has_scales:
            yield vector_weight("expert_scales", self.count)
        share_read = self.active / self.count
        for weight in MLP(self.width if self.held else 0, self.bias, "expert_", self.is_gated).weights(
            hidden, format, floats
        ):
            own = replace(weight, experts=self.held, has_own_inputs=weight.name == "down")
            yield replace(own, name=f"experts_{weight.name}", share_read=share_read)
        yield from self._shared.weights(hidden, format, floats)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        (shared, rows, columns) = self._shared.shard(ranks, place, format)
        held = share(self.count, ranks, place)
        return replace(self, held=len(held), first_held=held.start, shared_width=shared.width), rows, columns

    def buffers(self) -> dict[str, StepBuffer]:
        names = ("router_logits", "scores") if self.routing else ("scores",)
        return self._shared.buffers() | dict.fromkeys(names, StepBuffer(self.scores, "float32"))

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        """The same for every routing, since each token goes to as many experts."""
        return traits.experts_scratch_bytes(self, hidden, limits.max_num_batched_tokens, DTYPE_BYTES[dtype])

    def calibration_floats(self, hidden: int, sequences: int, length: int) -> int:
        return sequences * length * (hidden + self.count + 3 * self.active) + 4 * length * self.width

    def results(self, context: Context) -> TokenRows:
        """What the experts add to."""
        return context.hidden

    def forward(self, context: Context, post_norm: str | None) -> None:
        assert post_norm is None, "experts add straight to the hidden states"
        scores = self._score(context)
        if not context.is_first_rank:
            context.clear(context.hidden)

        def add_shared() -> None:
            if self.shared_width:
                mixed = self._shared.activate(context)
                if self.gates_shared:
                    context.ops.gated_activation(context.count, scores[:, -1:], mixed, "sigmoid", mixed)
                context.linear("down", mixed, context.hidden, accumulate=True)

        self._add_experts(context, scores, meanwhile=add_shared)

    def slabs(self, context: Context, on_cpu: bool) -> Iterator[HeldExperts]:
        if not self.held:
            return
        ups, downs = context.slabs("experts_gate_up"), context.slabs("experts_down")
        stride = ups[-1].rows.stop // self.held
        for up, down in zip(ups, downs, strict=True):
            if up.is_on_cpu == on_cpu:
                some = replace(
                    self, first_held=self.first_held + up.rows.start // stride, held=len(up.rows) // stride
                )
                rows = {"experts_gate_up_bias": up.rows, "experts_down_bias": down.rows} if self.bias else {}
                biases = tuple(context.tensor(name)[own.start : own.stop] for name, own in rows.items())
                yield HeldExperts(some, up.matrix, down.matrix, biases)

    def _score(self, context: Context) -> TokenRows:
        *_, before, scores = context.buffers(self)
        context.linear("router", context.normed, before if self.routing else scores)
        if self.routing:
            offsets, scales = map(context.optional_tensor, ("router_offsets", "expert_scales"))
            context.ops.route(context.count, before, self, offsets, scales, scores)
        return scores

    def _add_experts(
        self, context: Context, scores: TokenRows, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """`meanwhile` adds more to the results, while the CPU computes any offloaded experts."""
        results = self.results(context)
        cpu_experts = context.cpu_experts if context.shard.layers[context.layer].cpu_experts else None
        if cpu_experts:
            cpu_experts.hand_over(context)
        for some in self.slabs(context, on_cpu=False):
            some.add(context, scores, results)
        meanwhile()
        if cpu_experts:
            cpu_experts.add_results(context, results)
        context.all_reduce(results)
