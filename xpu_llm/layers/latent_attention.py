"""DeepSeek's multi-head latent attention, with only the latent in the cache.

A head's key matrix is applied to its query, and its value matrix to what attention returns. So all heads
attend to one vector for each token: the latent, followed by the part of the keys that turns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from xpu_llm.base.run import Limits
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import PagedCache
from xpu_llm.layers.cuts import ColumnCuts, RowCuts, scaled, share
from xpu_llm.layers.kind import CacheBuffer, Context, LayerKind, StepBuffer, TokenRows, Traits
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import Weight, linear_weights, vector_weight
from xpu_llm.quant.formats import WeightFormat

_EPSILON = 1e-6  # of its own norms, whatever the model's is


@dataclass(frozen=True)
class LatentAttention(LayerKind):
    heads: int
    query_rank: int  # 0: the queries come straight from the hidden states
    latent_dim: int
    key_dim: int  # without the part that turns
    value_dim: int
    rope: Rope
    scale_dim: float
    bias: bool = False

    ops = ("linear", "norm", "multiply_heads", "rope_store", "attention")

    @cached_property
    def _attention(self) -> Attention:
        width = self.latent_dim + self.rope.width
        return Attention(self.heads, 1, width, self.rope, scale_dim=self.scale_dim, is_latent=True)

    @property
    def _query_dim(self) -> int:
        return self.key_dim + self.rope.width

    @property
    def cache_names(self) -> tuple[str, ...]:
        return self._attention.cache_names

    @property
    def operand_sizes(self) -> tuple[int, int]:
        return super().operand_sizes[0], self._attention.head_dim

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def most_ranks(self) -> int:
        return self.heads

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        if rank := self.query_rank:
            yield from linear_weights("query_down", {"query_down": rank}, hidden, format, self.bias)
            yield vector_weight("query_latent_norm", rank)
        queries = {"query_up" if rank else "query": self.heads * self._query_dim}
        yield Weight("query_up", queries, rank or hidden, format)
        yield from linear_weights("latent", {"latent": self._attention.head_dim}, hidden, format, self.bias)
        yield vector_weight("latent_norm", self.latent_dim)
        # The first is the transpose of what is stored, so a stored checkpoint's groups would not suit it.
        for name, rows, columns in (
            ("key_up", self.latent_dim, self.key_dim),
            ("value_up", self.value_dim, self.latent_dim),
        ):
            yield Weight(name, {name: rows}, columns, floats, heads=self.heads, stays_float=True)
        yield from linear_weights(
            "output", {"output": hidden}, self.heads * self.value_dim, format, self.bias
        )

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        heads = share(self.heads, ranks, place)
        rows: RowCuts = dict.fromkeys(("query", "query_up"), (scaled(heads, self._query_dim),))
        return (
            replace(self, heads=len(heads)),
            rows | {"heads": (heads,)},
            {"output": scaled(heads, self.value_dim)},
        )

    def cache(self, limits: Limits) -> PagedCache:
        return self._attention.cache(limits)

    def cache_buffers(self, limits: Limits, kv_dtype: str, dtype: str, traits: Traits) -> list[CacheBuffer]:
        return self._attention.cache_buffers(limits, kv_dtype, dtype, traits)

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        return self._attention.kv_bytes_per_token(kv_dtype)

    def buffers(self) -> dict[str, StepBuffer]:
        return self._attention.buffers() | {
            "query_latent": StepBuffer(self.query_rank or 1),
            "queries": StepBuffer(self.heads * self._query_dim),
            "values": StepBuffer(self.heads * self.value_dim),
        }

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        width = self.latent_dim + max(self.key_dim, self.value_dim)
        own = traits.heads_scratch_bytes(limits.max_num_batched_tokens, self.heads, width)
        return max(own, self._attention.scratch_bytes(hidden, dtype, limits, traits))

    def forward(self, context: Context, post_norm: str | None) -> None:
        qkv, mixed, query_latent, queries, values = context.buffers(self)
        own_queries, latent = qkv[:, : self._attention.query_width], qkv[:, self._attention.query_width :]
        context.linear("latent", context.normed, latent)
        if self.query_rank:
            context.linear("query_down", context.normed, query_latent)
            context.norm("query_latent_norm", query_latent, query_latent, epsilon=_EPSILON)
        context.linear("query_up", query_latent if self.query_rank else context.normed, queries)
        self._norm_latent(context, latent)
        (keys_up,), (values_up,) = context.slabs("key_up"), context.slabs("value_up")
        multiply, count, scratch = context.ops.multiply_heads, context.count, context.scratch
        multiply(count, queries, keys_up.matrix, self.heads, self.latent_dim, scratch, own_queries)
        self._attention.turn_and_store(context, qkv)
        self._attention.attend(context, qkv, mixed)
        multiply(count, mixed, values_up.matrix, self.heads, self.value_dim, scratch, values)
        context.add("output", values, post_norm)

    def store(self, context: Context) -> None:
        qkv = context.buffers(self)[0]
        context.linear("latent", context.normed, latent := qkv[:, self._attention.query_width :])
        self._norm_latent(context, latent)
        self._attention.turn_and_store(context, qkv)

    def _norm_latent(self, context: Context, latent: TokenRows) -> None:
        own = latent[:, : self.latent_dim]
        context.norm("latent_norm", own, own, epsilon=_EPSILON)
