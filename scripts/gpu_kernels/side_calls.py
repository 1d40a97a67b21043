"""The calls that only encoders, images and adapters need, at published shapes."""

from collections.abc import Callable

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.ops import Batch
from xpu_llm.base.run import Limits
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.rope import NO_ROPE, Rope
from xpu_llm.spec.backends import BackendTraits

_ATTENTIONS = (
    Attention(12, 12, 32, NO_ROPE, has_spans=True),  # MiniLM
    Attention(12, 12, 64, NO_ROPE, has_spans=True),  # BERT
    Attention(16, 16, 72, NO_ROPE, has_spans=True),  # SigLIP
    Attention(16, 16, 80, Rope(80, 10_000), window=1, has_spans=True),  # Qwen2.5-VL's tower
    Attention(8, 4, 256, Rope(256, 10_000), window=1024, has_spans=True),  # Gemma 3's decoder
)


def side_calls(
    empty: Callable[[tuple[int, ...], torch.dtype], Tensor], limits: Limits, traits: BackendTraits
) -> list[Call]:
    """`empty` makes a tensor that needs no memory."""
    calls: list[Call] = []
    ops, tokens, sequences = Recorder(calls.append), limits.max_num_batched_tokens, limits.max_num_seqs

    def ints(*shape: int) -> Tensor:
        return empty(shape, torch.int32)

    def floats(*shape: int) -> Tensor:
        return empty(shape, torch.float32)

    def halves(*shape: int) -> Tensor:
        return empty(shape, torch.float16)

    count, by_token, hidden, wide = ints(1), ints(tokens), halves(tokens, 1152), halves(tokens, 4304)
    ops.gather_rows(count, by_token, floats(729, 1152), hidden, accumulate=True)
    ops.layer_norm(count, hidden, floats(1152), floats(1152), 1e-6, hidden)
    ops.clamp(count, hidden, floats(2), hidden)
    ops.activate(count, wide, "gelu", wide)
    ops.pool_rows(count, by_token, by_token, hidden, floats(tokens, 1152))
    for rank in (16, 100):
        scratch = empty((traits.low_rank_scratch_bytes(tokens, rank),), torch.uint8)
        down, up = halves(4, rank, 1152), halves(4, rank, 4304)
        ops.add_low_rank(count, by_token, hidden, ints(4), down, up, scratch, wide)

    tables = ints(sequences, limits.blocks_per_request)
    batch = Batch(count, by_token, by_token, ints(1), ints(sequences + 1), tables, ints(tokens, 2))
    for spec in _ATTENTIONS:
        qkv, out = halves(tokens, spec.qkv_width), halves(tokens, spec.query_width)
        cache = halves(2, spec.kv_heads, limits.kv_blocks * limits.block_size, spec.head_dim)
        scratch = empty((traits.attention_scratch_bytes(spec, limits),), torch.uint8)
        ops.rope_store(batch, spec, floats(tokens, spec.rope.table_width), qkv, cache)
        ops.attention(batch, spec, limits.block_size, qkv, cache, scratch, out)
    return calls
