"""Causal attention over a paged KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DTYPE_BYTES, ceil_div
from xpu_llm.layers.caches import PagedCache, scale_elements
from xpu_llm.layers.cuts import ColumnCuts, RowCuts, scaled, share_heads
from xpu_llm.layers.kind import CacheBuffer, Context, LayerKind, StepBuffer, TokenRows, Traits
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import Weight, constant_weight, linear_weights, vector_weight
from xpu_llm.quant.formats import WeightFormat

# A cache for one full-length request has room for so many windows, so that shorter requests can share it.
_LEAST_WINDOWS = 4


@dataclass(frozen=True)
class Attention(LayerKind):
    """Full attention, or with `window` attention to so many latest tokens, the query's included."""

    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # Of each head, with weights or plain; or of all heads together.
    qk_norm: Literal["heads", "plain", "whole"] | None = None
    output_gate: bool = False  # projected after the values, and as wide as the queries
    scale_dim: float | None = None  # scores are divided by its root, instead of the head size's
    score_cap: float | None = None
    has_sinks: bool = False  # each head has a score that takes its share of the softmax, and has no value
    is_chunked: bool = False  # the window starts at a multiple of its size
    value_norm: bool = False  # a plain one
    values_from_keys: bool = False  # before those are normed and turned
    shared_layer: int | None = None  # whose keys and values it reads, having none of its own
    has_spans: bool = False  # a token also sees all of its span, as an image's or an encoder's tokens do
    keeps_no_past: bool = False  # a request takes one step, so all such layers take turns with one cache
    lags: bool = False  # its queries come a position after the last key, so its window is that much shorter
    is_latent: bool = False  # the cached keys serve as values, and the end of a head turns

    ops = ("linear", "norm", "rope_store", "attention", "gated_activation")

    @property
    def stores(self) -> bool:
        return self.shared_layer is None

    @property
    def cache_layer(self) -> int | None:
        return self.shared_layer

    @property
    def cache_names(self) -> tuple[str, ...]:
        return ("kv_cache",) * self.stores

    @property
    def planes(self) -> int:
        """Of its cache: keys and values, or one for both."""
        return 1 if self.is_latent else 2

    @property
    def stored_heads(self) -> int:
        """Those after the queries that go into the cache."""
        return self.planes * self.kv_heads * self.stores

    @property
    def rope_start(self) -> int:
        return self.head_dim - self.rope.width if self.is_latent else 0

    @property
    def score_scale(self) -> float:
        return float((self.scale_dim or self.head_dim) ** -0.5)

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width * (1 + self.output_gate) + self.planes * self.kv_width

    @property
    def operand_sizes(self) -> tuple[int, int]:
        return self.qkv_width, self.head_dim

    @property
    def label(self) -> str:
        traits = {
            f"{'chunks' if self.is_chunked else 'window'} {self.window}": self.window,
            "sinks": self.has_sinks,
            "spans": self.has_spans,
            "latent": self.is_latent,
            "shared": not self.stores,
            "interleaved": self.rope.is_interleaved,
            "scaled": self.rope.query_scaling,
        }
        heads = f"{self.query_heads}/{self.kv_heads}x{self.head_dim}"
        return " ".join([heads, *(word for word, holds in traits.items() if holds)])

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def most_ranks(self) -> int:
        return self.query_heads

    fused_heads = most_ranks

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        yield from linear_weights("qkv", self._projected, hidden, format, self.qkv_bias)
        yield from linear_weights("output", {"output": hidden}, self.query_width, format, self.output_bias)
        for name in ("query", "key")[: 1 + self.stores] if self.qk_norm else ():
            length = self._projected[name] if self.qk_norm == "whole" else self.head_dim
            yield (constant_weight if self.qk_norm == "plain" else vector_weight)(f"{name}_norm", length)
        if self.value_norm and self.stores:
            yield constant_weight("value_norm", self.head_dim)
        if self.has_sinks:
            yield vector_weight("sinks", self.query_heads)

    @property
    def _projected(self) -> dict[str, int]:
        parts = {
            "query": self.query_width,
            "key": self.kv_width * self.stores,
            "value": self.kv_width * (self.stores and not self.values_from_keys),
            "output_gate": self.query_width * self.output_gate,
        }
        return {name: rows for name, rows in parts.items() if rows}

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        if self.qk_norm == "whole":  # which needs all heads
            return self, {}, {}
        kv_heads, query_heads = share_heads(self.kv_heads, self.query_heads // self.kv_heads, ranks, place)
        queries, keys = scaled(query_heads, self.head_dim), scaled(kv_heads, self.head_dim)
        rows: RowCuts = {"query": (queries,), "output_gate": (queries,), "key": (keys,), "value": (keys,)}
        rows["sinks"] = (query_heads,)
        return replace(self, query_heads=len(query_heads), kv_heads=len(kv_heads)), rows, {"output": queries}

    def cache(self, limits: Limits) -> PagedCache:
        if self.keeps_no_past:
            step = ceil_div(limits.max_num_batched_tokens, limits.block_size) + limits.sequences_per_step
            return PagedCache(min(limits.kv_blocks, step))
        if self.window is None or (tokens := self.window + self.lags) >= limits.max_model_len:
            return PagedCache(limits.kv_blocks)
        window = ceil_div(tokens, limits.block_size) + 1  # it need not start where a block does
        # Blocks beyond one full-length request's may serve short requests, which fill both kinds alike.
        beyond = max(0, limits.kv_blocks - limits.blocks_per_request)
        held = min(limits.max_num_seqs * window, _LEAST_WINDOWS * window + beyond)
        step = ceil_div(limits.max_num_batched_tokens, limits.block_size)
        return PagedCache(min(limits.kv_blocks, held + step), tokens)

    def cache_buffers(self, limits: Limits, kv_dtype: str, dtype: str, traits: Traits) -> list[CacheBuffer]:
        slots = traits.cache_slots(self.cache(limits).blocks * limits.block_size)
        return [
            ((self.planes, self.kv_heads, slots, self.head_dim + scale_elements(kv_dtype)), kv_dtype)
        ] * self.stores

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        heads = 0 if self.keeps_no_past else self.stored_heads
        return heads * (self.head_dim + scale_elements(kv_dtype)) * DTYPE_BYTES[kv_dtype]

    def buffers(self) -> dict[str, StepBuffer]:
        return {"projected": StepBuffer(self.qkv_width), "mixed": StepBuffer(self.query_width)}

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        return traits.attention_scratch_bytes(self, limits)

    def forward(self, context: Context, post_norm: str | None) -> None:
        qkv, mixed = context.buffers(self)
        self.store(context)
        self.attend(context, qkv, mixed)
        if self.output_gate:
            context.ops.gated_activation(context.count, qkv[:, -self.query_width :], mixed, "sigmoid", mixed)
        context.add("output", mixed, post_norm, is_whole=self.qk_norm == "whole")

    def store(self, context: Context) -> None:
        qkv = context.buffers(self)[0]
        queries, keys = qkv[:, : self.query_width], qkv[:, self.query_width :][:, : self.kv_width]
        context.linear("qkv", context.normed, qkv)
        if self.value_norm and self.stores:
            values = qkv[:, self.query_width + self.kv_width :][:, : self.kv_width]
            context.norm("value_norm", keys if self.values_from_keys else values, values)
        if self.qk_norm:
            context.norm("query_norm", queries, queries)
        if self.qk_norm and self.stores:
            context.norm("key_norm", keys, keys)
        self.turn_and_store(context, qkv)

    def turn_and_store(self, context: Context, qkv: TokenRows) -> None:
        cache, (cos_sin, rows) = self._cache_tensor(context), context.rope_table(self.rope)
        batch = replace(context.batch(self.cache(context.limits)), positions=rows)
        context.ops.rope_store(batch, self, cos_sin, qkv, cache)

    def attend(self, context: Context, qkv: TokenRows, out: TokenRows) -> None:
        cache, sinks = self._cache_tensor(context), context.optional_tensor("sinks")
        batch = context.batch(self.cache(context.limits))
        context.ops.attention(batch, self, context.limits.block_size, qkv, cache, context.scratch, out, sinks)

    def _cache_tensor(self, context: Context) -> TokenRows:
        return context.tensor(
            "kv_cache", min(context.shard.layers) if self.keeps_no_past else self.shared_layer
        )
