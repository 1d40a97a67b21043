"""The recurrent mixer of Qwen3-Next and Qwen3.5."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from xpu_llm.layers.cuts import ColumnCuts, RowCuts, scaled, share_heads
from xpu_llm.layers.kind import Context, StepBuffer
from xpu_llm.layers.recurrent import Recurrent
from xpu_llm.layers.weight import Weight, vector_weight
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    """A causal convolution and the gated delta rule. A request has a state of fixed size."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int

    ops = ("linear", "norm", "convolve", "delta_rule", "gated_activation")

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolution_channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def label(self) -> str:
        return f"{self.value_heads}/{self.key_heads}x{self.key_dim}x{self.value_dim}"

    @property
    def most_ranks(self) -> int:
        return self.value_heads

    @property
    def fused_heads(self) -> int:
        return self.key_heads

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        keys, values = self.key_width, self.value_width
        inputs = {"state_query": keys, "state_key": keys, "state_value": values, "state_gate": values}
        yield Weight("state_input", inputs, hidden, format)
        rates = {"write": self.value_heads, "decay": self.value_heads}
        yield Weight("state_rates", rates, hidden, floats, stays_float=True)
        yield Weight("state_output", {"state_output": hidden}, values, format)
        yield from self.convolution_weights(has_bias=False)
        yield Weight("state_decay", {"log_rate": self.value_heads, "step_offset": self.value_heads})
        yield vector_weight("state_norm", self.value_dim)

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        key_heads, value_heads = share_heads(self.key_heads, self.value_heads // self.key_heads, ranks, place)
        keys, values = scaled(key_heads, self.key_dim), scaled(value_heads, self.value_dim)
        rows: RowCuts = {
            **dict.fromkeys(("state_query", "state_key"), (keys,)),
            **dict.fromkeys(("state_value", "state_gate"), (values,)),
            **dict.fromkeys(("write", "decay", "log_rate", "step_offset"), (value_heads,)),
            "convolution": (keys, scaled(keys, 1, self.key_width), scaled(values, 1, 2 * self.key_width)),
        }
        own = replace(self, key_heads=len(key_heads), value_heads=len(value_heads))
        return own, rows, {"state_output": values}

    def buffers(self) -> dict[str, StepBuffer]:
        return {
            "projected": StepBuffer(self.convolution_channels + self.value_width),
            "mixed": StepBuffer(self.value_width),
            "convolved": StepBuffer(self.convolution_channels),
            "rates": StepBuffer(2 * self.value_heads, "float32"),
        }

    def forward(self, context: Context, post_norm: str | None) -> None:
        ops, (projected, mixed, qkv, rates) = context.ops, context.buffers(self)
        channels, batch = self.convolution_channels, context.state_batch(self.cache(context.limits))
        context.linear("state_input", context.normed, projected)
        context.linear("state_rates", context.normed, rates)
        self.convolve(context, projected[:, :channels], "silu", qkv)
        ops.delta_rule(batch, self, qkv, rates, context.tensor("state_decay"), context.tensor("state"), mixed)
        context.norm("state_norm", mixed, mixed)
        ops.gated_activation(context.count, projected[:, channels:], mixed, "silu", mixed)
        context.add("state_output", mixed, post_norm)
