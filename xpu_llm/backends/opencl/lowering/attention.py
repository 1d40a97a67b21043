"""The ops on the KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

import torch

from xpu_llm.backends.calls import Call
from xpu_llm.backends.opencl.lowering.launch import (
    Argument,
    Defines,
    Launch,
    Scaled,
    Scratch,
    Span,
    launch,
    type_name,
)
from xpu_llm.backends.opencl.lowering.prepared import Prepared, preparing
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.traits import KEY_TILE, MOST_SPLIT_TOKENS, context_parts
from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import BLOCK_COLUMNS, WeightFormat

_NO_WINDOW = (1 << 31) - 1
_FEWEST_QUERIES = 8  # of a work-group
_LONGEST_ROTATED_HEAD = 256  # a longer one leaves no registers for that


@dataclass(frozen=True)
class Parts:
    """The scratch of an attention whose context is split across work-groups."""

    sums: Span
    most: int  # of one query
    counters: Span
    counter_count: int
    taken_bytes: int


def suits_dpas(call: Call) -> bool:
    return bool(call.operands["qkv"].itemsize == 2)


def can_prepare(call: Call, format: WeightFormat) -> bool:
    """Whether each work-group has all the columns that such a product's input takes together."""
    spec = call.operands["spec"]
    if not (format.is_rotated and format.group_size):
        return bool(spec.head_dim % BLOCK_COLUMNS == 0)
    neighbours = gcd(spec.query_heads // spec.kv_heads, _FEWEST_QUERIES)  # heads that are never parted
    return bool(
        neighbours * spec.head_dim % format.group_size == 0 and spec.head_dim <= _LONGEST_ROTATED_HEAD
    )


def parts_of(call: Call, step: Step) -> Parts | None:
    if step.size.least > MOST_SPLIT_TOKENS:
        return None
    spec, scratch = call.operands["spec"], Scratch(call.operands["scratch"])
    most = context_parts(call.operands["batch"].block_tables.shape[1] * call.operands["block_size"])
    queries = step.most_rows * spec.query_heads
    sums, counters = scratch.take(4 * queries * most * (spec.head_dim + 2)), scratch.take(4 * 2 * queries)
    return Parts(sums, most, counters, 2 * queries, scratch.taken_bytes)


def rope_store(
    call: Call, step: Step, norms: Sequence[Call] = (), parts: Parts | None = None
) -> Iterator[Launch]:
    """`norms` are those of the queries and of the keys. It clears the counters of `parts`."""
    batch, spec = call.operands["batch"], call.operands["spec"]
    defines, arguments = _cache(call)
    arguments |= {"positions": batch.positions, "slots": batch.slots, "cos_sin": call.operands["cos_sin"]}
    arguments |= {"rope_start": spec.rope_start, "rope_width": spec.rope.width}
    arguments |= {"is_interleaved": spec.rope.is_interleaved, "query_heads": spec.query_heads}
    for name, norm in zip(("query_weight", "key_weight"), norms, strict=False):
        arguments |= {name: norm.operands["weight"], "epsilon": norm.operands["epsilon"]}
    if parts is not None:
        arguments |= {"counters": parts.counters, "counter_count": parts.counter_count}
    groups = Scaled(call.count), spec.query_heads + spec.stored_heads, 1
    yield launch("rope_store.cl", "rope_store", groups, 64, {**defines, "NORMED": bool(norms)}, arguments)


def attention(
    call: Call,
    step: Step,
    has_clear_counters: bool = False,
    gate: Call | None = None,
    following: Prepared | None = None,
) -> Iterator[Launch]:
    batch, spec, qkv = (call.operands[name] for name in ("batch", "spec", "qkv"))
    variant, group, parts = step.variant, spec.query_heads // spec.kv_heads, parts_of(call, step)
    uses_dpas = variant.has_dpas and suits_dpas(call)
    # The sums of more queries would not fit in the registers.
    is_wide = uses_dpas and spec.head_dim <= 128 and (parts is None or group > _FEWEST_QUERIES)
    queries = _FEWEST_QUERIES * (2 if is_wide else 1)
    (cache_defines, arguments), (next_defines, next_arguments) = _cache(call), preparing(following)
    defines = {
        **cache_defines,
        **next_defines,
        "QUERIES": queries,
        "SPLIT": parts is not None,
        "CHUNKED": spec.is_chunked,
        "SPANS": spec.has_spans,
        "CAPPED": spec.score_cap is not None,
        "DPAS": uses_dpas,
        "EMULATED": uses_dpas and variant.is_emulated,
        "OPERAND": type_name(qkv.dtype),
        "CACHES_OPERANDS": qkv.dtype == call.operands["cache"].dtype,
    }
    arguments |= next_arguments | {name: call.operands[name] for name in ("block_size", "sinks", "out")}
    arguments |= {name: getattr(batch, name) for name in ("sequence_count", "query_starts", "positions")}
    arguments |= {"block_tables": batch.block_tables, "group": group, "window": spec.window or _NO_WINDOW}
    arguments |= {
        "scale": spec.score_scale,
        "cap": spec.score_cap,
        "spans": batch.spans_for(spec),
        "gate": gate.operands["gate"] if gate else None,
    }

    def staged(groups: tuple[Scaled, int, int], attends: bool, merges: bool) -> Launch:
        stage = defines | {"ATTENDS": attends, "MERGES": merges}
        return launch("attention.cl", "attention", groups, KEY_TILE, stage, arguments, variant.lanes)

    # Each sequence may leave one work-group partly filled.
    if parts is None:
        tiles = Scaled(call.count, group, queries * min(step.most_rows, len(batch.block_tables)), queries)
        yield staged((tiles, spec.kv_heads, 1), attends=True, merges=True)
        return
    arguments |= {"parts": parts.sums, "most_parts": parts.most, "counters": parts.counters}
    tiles = Scaled(call.count, group + queries, 0, queries)
    reach = _NO_WINDOW if spec.has_spans else spec.window or _NO_WINDOW
    seen = min(parts.most, ceil_div(reach + queries, KEY_TILE) + 1)
    is_one_launch = has_clear_counters and variant.lanes > 0  # OpenCL C 1.2 has no fence for that
    yield staged((tiles, spec.kv_heads, seen), attends=True, merges=is_one_launch)
    if not is_one_launch:
        yield staged((tiles, spec.kv_heads, 1), attends=False, merges=True)


def _cache(call: Call) -> tuple[Defines, dict[str, Argument]]:
    spec, cache = call.operands["spec"], call.operands["cache"]
    arguments = {"qkv": call.operands["qkv"], "cache": cache, "cache_slots": cache.shape[2]}
    defines = {"HEAD_DIM": spec.head_dim, "SCALED": cache.dtype == torch.int8, "LATENT": spec.is_latent}
    return defines, arguments | {"kv_heads": spec.kv_heads}
