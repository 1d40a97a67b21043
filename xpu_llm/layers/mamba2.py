"""The Mamba-2 mixer (Dao and Gu, 2024). Its B is called a key here, its C a query and its x a value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts, scaled, share
from xpu_llm.layers.kind import Context, StepBuffer
from xpu_llm.layers.recurrent import Recurrent
from xpu_llm.layers.weight import Weight, constant_weight, linear_weights, vector_weight
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class Mamba2(Recurrent):
    heads: int
    head_dim: int
    groups: int  # of heads that share a key, a query and a norm
    state_dim: int
    convolution_width: int
    epsilon: float = 1e-5
    convolution_bias: bool = True
    bias: bool = False
    is_whole: bool = False  # on each rank, since there are fewer groups than ranks

    ops = ("linear", "norm", "convolve", "selective_scan", "gated_activation", "scale")

    @property
    def value_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.groups * self.state_dim

    @property
    def convolution_channels(self) -> int:
        return self.value_width + 2 * self.key_width

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.state_dim, self.head_dim

    @property
    def label(self) -> str:
        return f"{self.heads}/{self.groups}x{self.state_dim}x{self.head_dim}"

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        keys, values = self.key_width, self.value_width
        inputs = {"state_gate": values, "state_value": values, "state_key": keys, "state_query": keys}
        yield from linear_weights("state_input", inputs | {"decay": self.heads}, hidden, format, self.bias)
        yield from linear_weights("state_output", {"state_output": hidden}, values, format, self.bias)
        yield from self.convolution_weights(self.convolution_bias)
        yield Weight("state_decay", dict.fromkeys(("log_rate", "step_offset", "skip"), self.heads))
        yield vector_weight("state_norm", values)
        if self.groups > 1:
            yield constant_weight("group_norm", values // self.groups)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        if self.groups < ranks:
            return replace(self, is_whole=True), {}, {}
        groups = share(self.groups, ranks, place)
        heads = scaled(groups, self.heads // self.groups)
        keys, values = scaled(groups, self.state_dim), scaled(heads, self.head_dim)
        first_key = self.value_width
        rows: RowCuts = {
            **dict.fromkeys(("state_query", "state_key"), (keys,)),
            **dict.fromkeys(("state_value", "state_gate", "state_norm"), (values,)),
            **dict.fromkeys(("decay", "log_rate", "step_offset", "skip"), (heads,)),
            "convolution": (values, scaled(keys, 1, first_key), scaled(keys, 1, first_key + self.key_width)),
        }
        return replace(self, heads=len(heads), groups=len(groups)), rows, {"state_output": values}

    def buffers(self) -> dict[str, StepBuffer]:
        return {
            "projected": StepBuffer(self.value_width + self.convolution_channels + self.heads),
            "mixed": StepBuffer(self.value_width),
            "convolved": StepBuffer(self.convolution_channels),
        }

    def forward(self, context: Context, post_norm: str | None) -> None:
        ops, (projected, mixed, convolved) = context.ops, context.buffers(self)
        batch, states = context.state_batch(self.cache(context.limits)), context.tensor("state")
        context.linear("state_input", context.normed, projected)
        self.convolve(context, projected[:, self.value_width : -self.heads], "silu", convolved)
        steps, decay = projected[:, -self.heads :], context.tensor("state_decay")
        ops.selective_scan(batch, self, convolved, steps, decay, states, mixed)
        ops.gated_activation(context.count, projected[:, : self.value_width], mixed, "silu", mixed)
        context.norm("group_norm" if self.groups > 1 else "state_norm", mixed, mixed, epsilon=self.epsilon)
        if self.groups > 1:
            ops.scale(context.count, mixed, context.tensor("state_norm"), mixed)
        context.add("state_output", mixed, post_norm, self.is_whole)
