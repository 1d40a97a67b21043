"""Paged attention with a running softmax, over a cache of [keys and values, head, slot, dimension].

A query is one head of one token. Queries that share a KV head share its loads. Of one batch, the
sequences with a single new token go to `attend_parts`, the others to `attend_prompts`.
Both cut contexts into parts, so that a single user fills the device too. `join_parts` joins those.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.activations import capped
from xpu_llm.backends.triton.kernels.cache import read
from xpu_llm.backends.triton.kernels.overlap import let_next_start, wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded

# Finite, so that a query that has seen no key yet does not compute infinity minus infinity.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _visible(spans, token, position, is_token, WINDOW, CHUNKED):
    """The oldest and the newest key that a token sees."""
    oldest = position - position % WINDOW if CHUNKED else tl.maximum(position + 1 - WINDOW, 0)
    newest = position
    if spans is not None:
        oldest = tl.minimum(oldest, tl.load(spans + 2 * token, is_token, 0))
        newest = tl.load(spans + 2 * token + 1, is_token, 0)
    return oldest, newest


@triton.jit
def _attend(
    queries, oldest, newest, first, end, blocks,
    cache, kv_head, KV_HEADS, SLOTS, DIM, EXPONENT_BITS,
    BLOCK_SIZE, LATENT, SCALE, CAP, TILE_KEYS, MATRIX_UNIT,
):  # fmt: skip
    """Over the keys from `first` to `end`: each query's weighted sum, largest score and total weight."""
    dims = tl.arange(0, queries.shape[1])[None, :]
    mixed = tl.zeros(queries.shape, tl.float32)
    largest = tl.full((queries.shape[0],), LOWEST, tl.float32)
    total = tl.zeros((queries.shape[0],), tl.float32)
    for start in range(first, end, TILE_KEYS):
        at = start + tl.arange(0, TILE_KEYS)
        slots = tl.load(blocks + at // BLOCK_SIZE, at < end, 0) * BLOCK_SIZE + at % BLOCK_SIZE
        key = read(cache, kv_head, slots[:, None], dims, at[:, None] < end, SLOTS, DIM, EXPONENT_BITS)
        if MATRIX_UNIT:
            scores = tl.dot(queries, tl.trans(key.to(queries.dtype)), input_precision="ieee")
        else:
            scores = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1)[None, :]
        visible = (at[None, :] >= oldest[:, None]) & (at[None, :] <= newest[:, None]) & (at[None, :] < end)
        scores *= SCALE
        if CAP is not None:
            scores = capped(scores, CAP)
        scores = tl.where(visible, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        value = (
            key
            if LATENT
            else read(
                cache, KV_HEADS + kv_head, slots[:, None], dims, at[:, None] < end, SLOTS, DIM, EXPONENT_BITS
            )
        )
        mixed *= decay[:, None]
        if MATRIX_UNIT:
            mixed = tl.dot(weights.to(queries.dtype), value.to(queries.dtype), mixed, input_precision="ieee")
        else:
            mixed += tl.sum(tl.reshape(weights, (TILE_KEYS, 1)) * value.to(tl.float32), 0)[None, :]
        total = total * decay + tl.sum(weights, 1)
        largest = new_largest
    return mixed, largest, total


@triton.jit
def _part(first, end, part, part_count, TILE_KEYS):
    span = tl.cdiv(end - first, part_count * TILE_KEYS) * TILE_KEYS
    return first + part * span, tl.minimum(first + (part + 1) * span, end)


@triton.jit
def _store_part(parts, entries, mixed, largest, total, is_query, DIM):
    target, dims = parts + entries * (DIM + 2), tl.arange(0, mixed.shape[1])[None, :]
    tl.store(target[:, None] + dims, mixed, is_query[:, None] & (dims < DIM))
    tl.store(target + DIM, largest, is_query)
    tl.store(target + DIM + 1, total, is_query)


@triton.jit(do_not_specialize=["part_count"])
def attend_prompts(
    token_count, sequence_count, query_starts, positions, spans, block_tables, qkv, cache, sinks,
    parts, part_count, out,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, STRIDE: tl.constexpr, EXPONENT_BITS: tl.constexpr,
    CHUNKED: tl.constexpr, LATENT: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, MATRIX_UNIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Sequence s has the tiles from s + (the queries before it) // TILE_QUERIES on, so none straddles two.

    `parts` is [token, query head, part, DIM + 2]. Without it, the whole context goes straight to `out`.
    """
    let_next_start(OVERLAPS)
    wait(OVERLAPS)
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    tile, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence, above = tile * 0, tl.load(sequence_count)
    if tl.load(token_count) > above:
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = middle + tl.load(query_starts + middle) * GROUP // TILE_QUERIES <= tile
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
        first_token = tl.load(query_starts + sequence)
        length = tl.load(query_starts + sequence + 1) - first_token
        first_query = (tile - sequence - first_token * GROUP // TILE_QUERIES) * TILE_QUERIES
        if (length > 1) & (first_query < length * GROUP):
            query = first_query + tl.arange(0, TILE_QUERIES)
            tokens = (first_token + query // GROUP)[:, None].to(tl.int64)
            dims = tl.arange(0, TILE_DIM)[None, :]
            columns = (kv_head * GROUP + query % GROUP)[:, None] * DIM + dims
            inside = (query[:, None] < length * GROUP) & (dims < DIM)
            queries = tl.load(qkv + tokens * STRIDE + columns, inside, 0.0)
            base = tl.load(positions + first_token)
            low, high = (
                first_query // GROUP,
                tl.minimum((first_query + TILE_QUERIES - 1) // GROUP, length - 1),
            )
            first, _ = _visible(spans, first_token + low, base + low, low < length, WINDOW, CHUNKED)
            _, end = _visible(spans, first_token + high, base + high, high < length, WINDOW, CHUNKED)
            end += 1
            own = query // GROUP
            oldest, newest = _visible(spans, first_token + own, base + own, own < length, WINDOW, CHUNKED)
            if parts is not None:
                first, end = _part(first, end, part, part_count, TILE_KEYS)
            mixed, largest, total = _attend(
                queries, oldest, newest, first, end, block_tables + sequence * TABLE_WIDTH,
                cache, kv_head, KV_HEADS, SLOTS, DIM, EXPONENT_BITS,
                BLOCK_SIZE, LATENT, SCALE, CAP, TILE_KEYS, MATRIX_UNIT,
            )  # fmt: skip
            if parts is None:
                if sinks is not None:
                    total += tl.exp(tl.load(sinks + kv_head * GROUP + query % GROUP) - largest)
                store_rounded(out + tokens * (QUERY_HEADS * DIM) + columns, mixed / total[:, None], inside)
            else:
                heads = (first_token + query // GROUP) * QUERY_HEADS + kv_head * GROUP + query % GROUP
                _store_part(
                    parts, heads * part_count + part, mixed, largest, total, query < length * GROUP, DIM
                )


@triton.jit(do_not_specialize=["part_count"])
def attend_parts(
    sequence_count, query_starts, positions, spans, block_tables, qkv, cache, parts, part_count,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, STRIDE: tl.constexpr, EXPONENT_BITS: tl.constexpr,
    CHUNKED: tl.constexpr, LATENT: tl.constexpr,
    TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_DIM: tl.constexpr, MATRIX_UNIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`parts` is [sequence, query head, part, DIM + 2]: what `_attend` returns."""
    let_next_start(OVERLAPS)
    GROUP: tl.constexpr = QUERY_HEADS // KV_HEADS
    TILES: tl.constexpr = (GROUP + TILE_QUERIES - 1) // TILE_QUERIES
    kv_head, part, sequence = tl.program_id(0) // TILES, tl.program_id(1), tl.program_id(2)
    is_sequence = sequence < tl.load(sequence_count)
    token = tl.load(query_starts + sequence, is_sequence, 0)
    is_decoding = tl.load(query_starts + sequence + 1, is_sequence, 0) == token + 1
    position = tl.load(positions + token, is_decoding, 0)
    oldest, newest = _visible(spans, token, position, is_decoding, WINDOW, CHUNKED)
    first, end = _part(oldest, newest + 1, part, part_count, TILE_KEYS)
    wait(OVERLAPS)
    if is_decoding:
        member = tl.program_id(0) % TILES * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
        heads, dims = kv_head * GROUP + member, tl.arange(0, TILE_DIM)[None, :]
        inside = (member[:, None] < GROUP) & (dims < DIM)
        row = qkv + token.to(tl.int64) * STRIDE
        queries = tl.load(row + heads[:, None] * DIM + dims, inside, 0.0)
        mixed, largest, total = _attend(
            queries, oldest + member * 0, newest + member * 0, first, end,
            block_tables + sequence * TABLE_WIDTH,
            cache, kv_head, KV_HEADS, SLOTS, DIM, EXPONENT_BITS,
            BLOCK_SIZE, LATENT, SCALE, CAP, TILE_KEYS, MATRIX_UNIT,
        )  # fmt: skip
        entries = (sequence * QUERY_HEADS + heads) * part_count + part
        _store_part(parts, entries, mixed, largest, total, member < GROUP, DIM)


@triton.jit(do_not_specialize=["part_count"])
def join_parts(
    token_count, sequence_count, query_starts, sinks, parts, part_count, out, OF_PROMPTS: tl.constexpr,
    QUERY_HEADS: tl.constexpr, DIM: tl.constexpr, TILE_PARTS: tl.constexpr, TILE_DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A row of `parts` is a token of `attend_prompts`, or a sequence of `attend_parts`."""
    let_next_start(OVERLAPS)
    head, row, sequences = tl.program_id(0), tl.program_id(1), tl.load(sequence_count)
    if OF_PROMPTS:
        token, sequence = row, row * 0
        has_prompt = (row < tl.load(token_count)) & (tl.load(token_count) > sequences)
        above = tl.where(has_prompt, sequences, 0)
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = tl.load(query_starts + middle) <= token
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
        is_wanted = has_prompt & (tl.load(query_starts + sequence + 1) - tl.load(query_starts + sequence) > 1)
    else:
        token = tl.load(query_starts + row, row < sequences, 0)
        is_wanted = tl.load(query_starts + row + 1, row < sequences, 0) == token + 1
    wait(OVERLAPS)
    if is_wanted:
        part, dims = tl.arange(0, TILE_PARTS), tl.program_id(2) * TILE_DIM + tl.arange(0, TILE_DIM)
        source = parts + ((row * QUERY_HEADS + head) * part_count + part) * (DIM + 2)
        largest = tl.load(source + DIM, part < part_count, LOWEST)
        shares = tl.exp(largest - tl.max(largest))
        total = tl.sum(shares * tl.load(source + DIM + 1, part < part_count, 0.0))
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head) - tl.max(largest))
        inside = (part[:, None] < part_count) & (dims[None, :] < DIM)
        mixed = tl.sum(shares[:, None] * tl.load(source[:, None] + dims[None, :], inside, 0.0), 0)
        store_rounded(out + (token.to(tl.int64) * QUERY_HEADS + head) * DIM + dims, mixed / total, dims < DIM)
