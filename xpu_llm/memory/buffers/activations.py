"""The table's buffers for one step. They follow the token budget and the sampled rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from xpu_llm.base.run import MAX_BIASES, MAX_LOGPROBS, Limits
from xpu_llm.base.sampling import SAMPLING_FIELDS
from xpu_llm.base.sizes import MIB, ceil_div
from xpu_llm.layers.caches import PagedCache
from xpu_llm.layers.kind import StepBuffer
from xpu_llm.memory.buffer import Buffer, Flow, Kind, Place
from xpu_llm.quant.formats import FORMATS, Precision, WeightFormat
from xpu_llm.spec.backends import BackendTraits, default_temporary_bytes
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ShardShape
from xpu_llm.spec.weights import layer_weights

_EXCHANGED_BYTES = 2 * MIB  # at a time
_DECODER_OPS = ("embed", "norm", "gather_rows", "gather_columns", "soft_cap", "sample", "log_probabilities")


class _Matmul(NamedTuple):
    format: WeightFormat
    rows: int
    columns: int
    is_permuted: bool
    by_expert: bool


@lru_cache(maxsize=256)
def _matmuls(hidden: int, precision: Precision, shard: ShardShape) -> set[_Matmul]:
    return {
        _Matmul(weight.format, weight.rows, weight.columns, weight.is_permuted, bool(weight.experts))
        for layer in shard.layers
        for weight in layer_weights(layer, hidden, precision)
        if weight.format is not None
    }


def _named(
    prefix: str, dtype: str, flow: Flow | None = None, /, **shapes: tuple[int, ...]
) -> Iterator[Buffer]:
    return (
        Buffer(f"{prefix}.{name}", Kind.ACTIVATIONS, shape, dtype, flow=flow)
        for name, shape in shapes.items()
    )


def step_buffers(model: ModelSpec, shard: ShardShape, limits: Limits, dtype: str) -> Iterator[Buffer]:
    tokens, sequences, hidden = limits.max_num_batched_tokens, limits.sequences_per_step, model.hidden_size
    yield from _named("batch", "int32", Flow.IN, token_count=(1,), token_ids=(tokens,), positions=(tokens,))
    yield from _named("batch", "int32", Flow.IN, sequence_count=(1,), query_starts=(sequences + 1,))
    for cache in model.caches(limits):
        shapes: dict[str, tuple[int, ...]] = (
            {"slots": (tokens,), "block_tables": (sequences, limits.blocks_per_request)}
            if isinstance(cache, PagedCache)
            else {"snapshots": (tokens,), "sources": (sequences,), "targets": (sequences,)}
        )
        yield from _named(cache.name, "int32", Flow.IN, **shapes)
    step = dict.fromkeys(("hidden", "normed"), StepBuffer(hidden))
    for name, buffer in (pair for kind in shard.kinds for pair in kind.buffers().items()):
        step[name] = max(buffer, step.get(name, buffer))
    for name, (width, own_dtype) in step.items():
        yield Buffer(f"step.{name}", Kind.ACTIVATIONS, (tokens, width), own_dtype or dtype)
    if limits.parallel.ranks > 1:  # where gloo sends from and receives
        yield Buffer(
            "exchange", Kind.ACTIVATIONS, (limits.parallel.tensor, _EXCHANGED_BYTES), place=Place.HOST
        )
    short_rows = model.short_context_within(limits) or 0
    image_rows = tokens if model.vision and model.vision.mrope else 0
    if short_rows or image_rows:
        yield from _named("batch", "int32", Flow.IN, rope_rows=(tokens,))
    if model.has_spans:
        yield from _named("batch", "int32", Flow.IN, spans=(tokens, 2))
    if model.encoder:
        yield from _named(
            "batch", "int32", Flow.IN, **dict.fromkeys(("rows", "position_rows", "token_types"), (tokens,))
        )
    if model.mtp_layers:
        yield from _named("mtp", "int32", Flow.IN, rows=(tokens,), rope_rows=(tokens,))
    for index, rope in enumerate(model.ropes):
        rows = short_rows + limits.max_model_len + image_rows
        yield Buffer(f"rope.{index}", Kind.ACTIVATIONS, (rows, rope.table_width), "float32")


def reordering_buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, limits: Limits, dtype: str
) -> Iterator[Buffer]:
    """For the input of a matrix whose columns are permuted."""
    if widths := [p.columns for p in _matmuls(model.hidden_size, precision, shard) if p.is_permuted]:
        yield from _named("step", dtype, reordered=(limits.max_num_batched_tokens, max(widths)))


def head_buffers(model: ModelSpec, shard: ShardShape, limits: Limits, dtype: str) -> Iterator[Buffer]:
    rows = limits.logit_rows
    each, top, biases = (rows,), (rows, MAX_LOGPROBS), (rows, MAX_BIASES)
    yield from _named("head", dtype, hidden=(rows, model.hidden_size))
    yield from _named("head", "float32", logits=(rows, model.vocab_size))
    if limits.parallel.tensor > 1:
        yield from _named("head", "float32", own_logits=(rows, shard.vocab_rows))
    yield from _named("head", "int32", Flow.IN, count=(1,), rows=each)
    yield from _named("head", "int32", Flow.OUT, tokens=each)
    for name, field in SAMPLING_FIELDS.items():
        yield from _named("sampling", field.dtype, Flow.IN, **{name: each})
    yield from _named("sampling", "float32", Flow.IN, uniform=each, bias_values=biases)
    history, mask = (rows, limits.max_model_len), (rows, ceil_div(model.vocab_size, 32))
    yield from _named("sampling", "int32", Flow.IN, history=history, bias_tokens=biases, mask=mask)
    counts = "history_length", "prompt_length", "given_token", "bias_count", "has_mask"
    yield from _named("sampling", "int32", Flow.IN, **dict.fromkeys(counts, each))
    yield from _named("logprobs", "int32", Flow.IN, top_logprobs=each)
    yield from _named("logprobs", "int32", Flow.OUT, top_tokens=top)
    yield from _named("logprobs", "float32", Flow.OUT, chosen=each, top_values=top)


def pooling_buffers(model: ModelSpec, limits: Limits) -> Iterator[Buffer]:
    rows = limits.sequences_per_step
    yield from _named("pooling", "int32", Flow.IN, count=(1,), starts=(rows,), ends=(rows,))
    yield from _named("pooling", "float32", Flow.OUT, means=(rows, model.hidden_size))


def image_buffers(model: ModelSpec, outputs: int, limits: Limits, dtype: str) -> Iterator[Buffer]:
    """A step may hold nothing but image tokens."""
    tokens = limits.max_num_batched_tokens
    yield from _named("batch", "int32", Flow.IN, image_rows=(tokens,))
    yield from _named("step", dtype, images=(tokens, outputs * model.hidden_size))


def copy_buffers(limits: Limits) -> Iterator[Buffer]:
    """Which blocks go to or come from main memory."""
    blocks = (limits.blocks_per_request,)
    lists = _named("copies", "int32", count=(1,), source_blocks=blocks, target_blocks=blocks)
    return (replace(buffer, place=Place.HOST) for buffer in lists)


def op_buffers(
    model: ModelSpec, precision: Precision, shard: ShardShape, limits: Limits, traits: BackendTraits
) -> Iterator[Buffer]:
    """The scratch that ops are handed, and a bound on what they allocate themselves."""
    tokens = limits.max_num_batched_tokens
    hidden = model.hidden_size
    dtype = traits.activation_dtype(precision)
    sizes = [kind.scratch_bytes(hidden, dtype, limits, traits) for kind in shard.kinds]
    matmuls = _matmuls(hidden, precision, shard)
    sizes += (traits.linear_scratch_bytes(p.format, 1 if p.by_expert else tokens, p.columns) for p in matmuls)
    if model.per_layer_input:
        sizes.append(traits.linear_scratch_bytes(FORMATS[precision.dtype], tokens, hidden))
    ranks = (rank for layer in shard.layers for _, rank in layer.low_ranks)
    sizes += (traits.low_rank_scratch_bytes(tokens, rank) for rank in ranks)
    if has_head := shard.last and not model.pools:
        sizes.append(traits.sample_scratch_bytes(model.vocab_size, limits))
        sizes.append(
            traits.linear_scratch_bytes(precision.head or precision.vocabulary, limits.logit_rows, hidden)
        )
    yield Buffer("scratch", Kind.ACTIVATIONS, (max(sizes),))
    needs = [traits.zero_point_bytes(p.format, p.rows, p.columns) for p in matmuls if not p.by_expert]
    if has_head:
        needs.append(
            traits.zero_point_bytes(precision.head or precision.vocabulary, shard.vocab_rows, hidden)
        )
    if zero_points := max(needs):
        yield Buffer("zero_points", Kind.ACTIVATIONS, (zero_points,), "int8")
    widest, head_dim = map(max, (hidden, 0), *(kind.operand_sizes for kind in shard.kinds))
    temporary_bytes = traits.temporary_bytes(widest, head_dim, limits)
    if not all(traits.supports(op, kind) for kind in shard.kinds for op in (*kind.ops, *_DECODER_OPS)):
        temporary_bytes = max(temporary_bytes, default_temporary_bytes(head_dim, limits))
    yield Buffer("op temporaries", Kind.RESERVE, (temporary_bytes,))
