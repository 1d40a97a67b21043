"""Gemma 4's per-layer embeddings. Each layer gates its own slice of a second embedding, and adds it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer
from xpu_llm.layers.weight import Weight, vector_weight
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class PerLayerInput(LayerKind):
    """It is small, so each rank has all of it."""

    width: int
    layers: int
    vocab_size: int

    ops = ("linear", "norm", "gated_activation")

    @property
    def all_width(self) -> int:
        return self.layers * self.width

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        yield Weight("per_layer_gate", {"per_layer_gate": self.width}, hidden, format)
        yield Weight("per_layer_output", {"per_layer_output": hidden}, self.width, format)
        yield vector_weight("per_layer_post_norm", hidden)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        return self, {}, {}

    def buffers(self) -> dict[str, StepBuffer]:
        """The last holds all layers' inputs through the step."""
        wide = StepBuffer(self.all_width)
        return {"projected": wide, "mixed": StepBuffer(self.width), "per_layer": wide}

    def forward(self, context: Context, post_norm: str | None) -> None:
        projected, mixed, inputs = context.buffers(self)
        gate, own = projected[:, : self.width], inputs[:, context.layer * self.width :][:, : self.width]
        context.linear("per_layer_gate", context.hidden, gate)
        context.ops.gated_activation(context.count, gate, own, context.activation, mixed)
        context.linear("per_layer_output", mixed, context.normed)
        # The inputs lack their factor of 2 ** -0.5, which only the norm's epsilon notices.
        epsilon = 2 * context.shard.model.norm_epsilon
        context.norm("per_layer_post_norm", context.normed, context.hidden, accumulate=True, epsilon=epsilon)
