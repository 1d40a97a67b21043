"""A feed-forward network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts, share_width
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer, TokenRows
from xpu_llm.layers.weight import Weight, linear_weights
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class MLP(LayerKind):
    width: int  # 0 on a rank that got none, since there are more ranks than groups
    bias: bool = False
    prefix: str = ""  # of its weights' parts
    is_gated: bool = True
    squares: bool = True  # without a gate, the activation multiplies its own input, as in a squared ReLU

    ops = ("linear", "gated_activation")

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        if self.width:
            gate_up = {self.prefix + part: self.width for part in ("gate", "up")[not self.is_gated :]}
            yield from linear_weights("gate_up", gate_up, hidden, format, self.bias)
            yield from linear_weights("down", {f"{self.prefix}down": hidden}, self.width, format, self.bias)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        own = share_width(self.width, ranks, place, format)
        rows: RowCuts = {f"{self.prefix}gate": (own,), f"{self.prefix}up": (own,)}
        return replace(self, width=len(own)), rows, {f"{self.prefix}down": own}

    def buffers(self) -> dict[str, StepBuffer]:
        return {"projected": StepBuffer((1 + self.is_gated) * self.width), "mixed": StepBuffer(self.width)}

    def forward(self, context: Context, post_norm: str | None) -> None:
        context.add("down", self.activate(context) if self.width else None, post_norm)

    def activate(self, context: Context) -> TokenRows:
        gate_up, mixed = context.buffers(self)
        context.linear("gate_up", context.normed, gate_up)
        gate, up = gate_up[:, : self.width], gate_up[:, -self.width :]
        if self.is_gated or self.squares:
            context.ops.gated_activation(context.count, gate, up, context.activation, mixed)
        else:
            context.ops.activate(context.count, up, context.activation, mixed)
        return mixed
