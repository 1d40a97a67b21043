"""LFM2's mixer: a causal convolution between two gates."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts, share
from xpu_llm.layers.kind import Context, StepBuffer
from xpu_llm.layers.recurrent import Recurrent
from xpu_llm.layers.weight import Weight, linear_weights
from xpu_llm.quant.formats import WeightFormat

_INPUTS = ("write", "state_gate", "state_value")


@dataclass(frozen=True)
class ShortConvolution(Recurrent):
    width: int
    convolution_width: int
    bias: bool = False

    ops = ("linear", "convolve", "gated_activation")

    @property
    def convolution_channels(self) -> int:
        return self.width

    @property
    def most_ranks(self) -> int:
        return self.width

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        yield from linear_weights(
            "state_input", dict.fromkeys(_INPUTS, self.width), hidden, format, self.bias
        )
        yield from linear_weights("state_output", {"state_output": hidden}, self.width, format, self.bias)
        yield from self.convolution_weights(self.bias)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        own = share(self.width, ranks, place)
        return (
            replace(self, width=len(own)),
            dict.fromkeys((*_INPUTS, "convolution"), (own,)),
            {"state_output": own},
        )

    def buffers(self) -> dict[str, StepBuffer]:
        return {
            "projected": StepBuffer(3 * self.width),
            **dict.fromkeys(("mixed", "convolved"), StepBuffer(self.width)),
        }

    def forward(self, context: Context, post_norm: str | None) -> None:
        projected, mixed, convolved = context.buffers(self)
        context.linear("state_input", context.normed, projected)
        write, gate, values = projected.chunk(3, dim=1)
        context.ops.gated_activation(context.count, write, values, "identity", mixed)
        self.convolve(context, mixed, "identity", convolved)
        context.ops.gated_activation(context.count, gate, convolved, "identity", mixed)
        context.add("state_output", mixed, post_norm)
