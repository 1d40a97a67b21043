"""Causal attention over a paged KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import DTYPE_BYTES, ceil_div
from xpu_llm.layers.caches import PagedCache, scale_elements
from xpu_llm.layers.cuts import ColumnCuts, RowCuts, scaled, share_heads
from xpu_llm.layers.kind import CacheBuffer, Context, LayerKind, StepBuffer, Traits
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import Weight, linear_weights, vector_weight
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
    qk_norm: bool = False
    output_gate: bool = False  # projected after the values, and as wide as the queries
    scale_dim: float | None = None  # scores are divided by its root, instead of the head size's
    score_cap: float | None = None

    ops = ("linear", "norm", "rope_store", "attention", "gated_activation")
    cache_names = ("kv_cache",)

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
        return self.query_width * (1 + self.output_gate) + 2 * self.kv_width

    @property
    def operand_sizes(self) -> tuple[int, int]:
        return self.qkv_width, self.head_dim

    @property
    def label(self) -> str:
        window = f" window {self.window}" if self.window else ""
        return f"{self.query_heads}/{self.kv_heads}x{self.head_dim}{window}"

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    @property
    def most_ranks(self) -> int:
        return self.query_heads

    fused_heads = most_ranks

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        qkv = {"query": self.query_width, "key": self.kv_width, "value": self.kv_width}
        if self.output_gate:
            qkv["output_gate"] = self.query_width
        yield from linear_weights("qkv", qkv, hidden, format, self.qkv_bias)
        yield from linear_weights("output", {"output": hidden}, self.query_width, format, self.output_bias)
        if self.qk_norm:
            yield from (vector_weight(name, self.head_dim) for name in ("query_norm", "key_norm"))

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        kv_heads, query_heads = share_heads(self.kv_heads, self.query_heads // self.kv_heads, ranks, place)
        queries, keys = scaled(query_heads, self.head_dim), scaled(kv_heads, self.head_dim)
        rows: RowCuts = {"query": (queries,), "output_gate": (queries,), "key": (keys,), "value": (keys,)}
        return replace(self, query_heads=len(query_heads), kv_heads=len(kv_heads)), rows, {"output": queries}

    def cache(self, limits: Limits) -> PagedCache:
        if self.window is None or self.window >= limits.max_model_len:
            return PagedCache(limits.kv_blocks)
        window = ceil_div(self.window, limits.block_size) + 1  # it need not start where a block does
        # Blocks beyond one full-length request's may serve short requests, which fill both kinds alike.
        beyond = max(0, limits.kv_blocks - limits.blocks_per_request)
        held = min(limits.max_num_seqs * window, _LEAST_WINDOWS * window + beyond)
        step = ceil_div(limits.max_num_batched_tokens, limits.block_size)
        return PagedCache(min(limits.kv_blocks, held + step), self.window)

    def cache_buffers(self, limits: Limits, kv_dtype: str, dtype: str, traits: Traits) -> list[CacheBuffer]:
        slots = traits.cache_slots(self.cache(limits).blocks * limits.block_size)
        return [((2, self.kv_heads, slots, self.head_dim + scale_elements(kv_dtype)), kv_dtype)]

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        return 2 * self.kv_heads * (self.head_dim + scale_elements(kv_dtype)) * DTYPE_BYTES[kv_dtype]

    def buffers(self) -> dict[str, StepBuffer]:
        return {"projected": StepBuffer(self.qkv_width), "mixed": StepBuffer(self.query_width)}

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        return traits.attention_scratch_bytes(self, limits)

    def forward(self, context: Context, post_norm: str | None) -> None:
        ops, (qkv, mixed), cache = context.ops, context.buffers(self), context.tensor("kv_cache")
        batch = context.batch(self.cache(context.limits))
        context.linear("qkv", context.normed, qkv)
        if self.qk_norm:
            queries, keys = qkv[:, : self.query_width], qkv[:, self.query_width :][:, : self.kv_width]
            context.norm("query_norm", queries, queries)
            context.norm("key_norm", keys, keys)
        cos_sin, rows = context.rope_table(self.rope)
        ops.rope_store(replace(batch, positions=rows), self, cos_sin, qkv, cache)
        ops.attention(batch, self, context.limits.block_size, qkv, cache, context.scratch, mixed)
        if self.output_gate:
            ops.gated_activation(context.count, qkv[:, -self.query_width :], mixed, "sigmoid", mixed)
        context.add("output", mixed, post_norm)
