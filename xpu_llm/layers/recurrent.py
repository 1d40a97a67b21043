"""What the mixers with a state of fixed size share. Each begins with a causal convolution."""

from abc import abstractmethod
from collections.abc import Iterator

from xpu_llm.base.run import Limits
from xpu_llm.layers.caches import StateCache
from xpu_llm.layers.kind import Activation, CacheBuffer, Context, LayerKind, TokenRows, Traits
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.formats import FORMATS


class Recurrent(LayerKind):
    convolution_width: int

    @property
    @abstractmethod
    def convolution_channels(self) -> int: ...

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of what it keeps beside the convolution's latest inputs, if anything."""
        return ()

    @property
    def cache_names(self) -> tuple[str, ...]:
        return *("state",) * bool(self.state_shape), "convolution_tail"

    def cache(self, limits: Limits) -> StateCache:
        blocks = limits.sequences_per_step + limits.draft_states + limits.state_snapshots
        return StateCache(blocks, limits.state_snapshots)

    def cache_buffers(self, limits: Limits, kv_dtype: str, dtype: str, traits: Traits) -> list[CacheBuffer]:
        blocks = self.cache(limits).blocks
        states: list[CacheBuffer] = [((blocks, *self.state_shape), "float32")] if self.state_shape else []
        return [*states, ((blocks, self.convolution_width - 1, self.convolution_channels), dtype)]

    def convolution_weights(self, has_bias: bool) -> Iterator[Weight]:
        channels = self.convolution_channels
        yield Weight(
            "convolution",
            {"convolution": channels},
            self.convolution_width,
            FORMATS["float32"],
            stays_float=True,
        )
        if has_bias:
            yield Weight("convolution_bias", {"convolution_bias": channels})

    def convolve(self, context: Context, x: TokenRows, activation: Activation, out: TokenRows) -> None:
        (taps,), tails = context.slabs("convolution"), context.tensor("convolution_tail")
        batch, bias = (
            context.state_batch(self.cache(context.limits)),
            context.optional_tensor("convolution_bias"),
        )
        context.ops.convolve(batch, x, taps.matrix, tails, out, bias, activation)
