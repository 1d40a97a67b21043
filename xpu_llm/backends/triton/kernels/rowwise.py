"""The ops that treat each token's row by itself."""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.activations import activate, capped
from xpu_llm.backends.triton.kernels.cache import write
from xpu_llm.backends.triton.kernels.hadamard import hadamard
from xpu_llm.backends.triton.kernels.overlap import count_after_wait, let_next_start, wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def gather_rows(
    count, indices, x, out, X_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    index = tl.load(indices + row, row < count_after_wait(count, OVERLAPS), -1).to(tl.int64)
    if index >= 0:
        values = tl.load(x + index * X_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        if ACCUMULATE:
            values += tl.load(out + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            tl.debug_barrier()
        store_rounded(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def pool_rows(
    count, starts, ends, x, out, X_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        start, end = tl.load(starts + row), tl.load(ends + row)
        sums = tl.zeros((TILE_TOKENS, TILE), tl.float32)
        for first in range(start, end, TILE_TOKENS):
            tokens = (first + tl.arange(0, TILE_TOKENS)[:, None]).to(tl.int64)
            inside = (tokens < end) & (columns[None, :] < WIDTH)
            sums += tl.load(x + tokens * X_STRIDE + columns[None, :], inside, 0.0).to(tl.float32)
        mean = tl.sum(sums, 0) / tl.maximum(end - start, 1).to(tl.float32)
        store_rounded(out + row * WIDTH + columns, mean, columns < WIDTH)


@triton.jit
def gather_columns(count, indices, x, out, WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        sources = tl.load(indices + columns, columns < WIDTH, 0)
        tl.store(out + row * WIDTH + columns, tl.load(x + row * WIDTH + sources), columns < WIDTH)


@triton.jit
def inverse_rms(x, EPSILON, WIDTH, TILE):
    squares = tl.zeros((TILE,), tl.float32)
    for first in range(0, WIDTH, TILE):
        columns = first + tl.arange(0, TILE)
        values = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
        squares += values * values
    return 1.0 / tl.sqrt(tl.sum(squares) / WIDTH + EPSILON)


@triton.jit
def norm(
    count, x, weight, out,
    EPSILON: tl.constexpr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A program for each stretch of each row."""
    row = tl.program_id(0).to(tl.int64)
    if row < count_after_wait(count, OVERLAPS):
        x += row * X_STRIDE + tl.program_id(1) * WIDTH
        out += row * OUT_STRIDE + tl.program_id(1) * WIDTH
        scale = inverse_rms(x, EPSILON, WIDTH, TILE)
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            values = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
            normed = values * scale * tl.load(weight + columns, columns < WIDTH, 0.0)
            if ACCUMULATE:
                normed += tl.load(out + columns, columns < WIDTH, 0.0).to(tl.float32)
            tl.debug_barrier()  # in place: where threads share an element, all must have read it
            store_rounded(out + columns, normed, columns < WIDTH)


@triton.jit
def layer_norm(
    count, x, weight, bias, out,
    EPSILON: tl.constexpr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < count_after_wait(count, OVERLAPS):
        x += row * X_STRIDE
        sums, squares = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            sums += tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
        mean = tl.sum(sums) / WIDTH
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            centred = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32) - mean
            squares += tl.where(columns < WIDTH, centred * centred, 0.0)
        scale = 1.0 / tl.sqrt(tl.sum(squares) / WIDTH + EPSILON)
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            centred = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32) - mean
            normed = centred * scale * tl.load(weight + columns, columns < WIDTH, 0.0)
            if bias is not None:
                normed += tl.load(bias + columns, columns < WIDTH, 0.0)
            tl.debug_barrier()
            store_rounded(out + row * OUT_STRIDE + columns, normed, columns < WIDTH)


@triton.jit
def activate_rows(
    count, x, out, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        values = tl.load(x + row * X_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.debug_barrier()
        store_rounded(out + row * OUT_STRIDE + columns, activate(values, ACTIVATION), columns < WIDTH)


@triton.jit
def clamp(
    count, x, bounds, out, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        values = tl.load(x + row * X_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        least, most = tl.load(bounds), tl.load(bounds + 1)
        values = tl.where(values < least, least, tl.where(values > most, most, values))  # a NaN stays
        store_rounded(out + row * OUT_STRIDE + columns, values, columns < WIDTH)


@triton.jit
def gated_activation(
    count, gate, up, out,
    GATE_STRIDE: tl.constexpr, GATE_STEP: tl.constexpr, UP_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        gates = tl.load(gate + row * GATE_STRIDE + columns * GATE_STEP, columns < WIDTH, 0.0).to(tl.float32)
        values = tl.load(up + row * UP_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.debug_barrier()
        store_rounded(out + row * WIDTH + columns, activate(gates, ACTIVATION) * values, columns < WIDTH)


@triton.jit
def soft_cap(
    count, logits, CAP: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        values = tl.load(logits + row * WIDTH + columns, columns < WIDTH, 0.0)
        tl.debug_barrier()
        tl.store(logits + row * WIDTH + columns, capped(values, CAP), columns < WIDTH)


@triton.jit
def add(count, x, out, WIDTH: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        at, inside = row * WIDTH + columns, columns < WIDTH
        total = tl.load(out + at, inside, 0.0).to(tl.float32) + tl.load(x + at, inside, 0.0)
        tl.debug_barrier()
        store_rounded(out + at, total, inside)


@triton.jit
def scale(
    count,
    x,
    weight,
    out,
    WEIGHT_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        at, inside = row * WIDTH + columns, columns < WIDTH
        scaled = tl.load(x + at, inside, 0.0).to(tl.float32) * tl.load(
            weight + columns * WEIGHT_STEP, inside, 0.0
        )
        tl.debug_barrier()
        store_rounded(out + at, scaled, inside)


@triton.jit
def multiply_heads(
    count, x, weight, out,
    HEADS: tl.constexpr, ROWS: tl.constexpr, HEAD_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    X_WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, OUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The widths are one head's."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if token < count_after_wait(count, OVERLAPS):
        rows, x = tl.program_id(2) * TILE_ROWS + tl.arange(0, TILE_ROWS), x + (token * HEADS + head) * X_WIDTH
        sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for first in range(0, COLUMNS, TILE_COLUMNS):
            columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
            at = (head * HEAD_ROWS + rows[:, None]) * COLUMNS + columns
            own = tl.load(weight + at, (rows[:, None] < ROWS) & (columns < COLUMNS), 0.0).to(tl.float32)
            sums += own * tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32)
        rest = tl.load(x + COLUMNS - ROWS + rows, (rows >= ROWS) & (rows < OUT_WIDTH), 0.0).to(tl.float32)
        result = tl.where(rows < ROWS, tl.sum(sums, 1), rest)
        store_rounded(out + token * OUT_STRIDE + head * OUT_WIDTH + rows, result, rows < OUT_WIDTH)


@triton.jit
def rope_store(
    count, positions, slots, cos_sin, qkv, cache,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOTS: tl.constexpr,
    STRIDE: tl.constexpr, EXPONENT_BITS: tl.constexpr, ROPE_WIDTH: tl.constexpr, SPREAD_STAGES: tl.constexpr,
    ALL_HEADS: tl.constexpr, ROPE_START: tl.constexpr, INTERLEAVED: tl.constexpr, SCALES: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_DIM: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A row's heads are its queries, keys and values; the last two kinds lie in the cache in that order."""
    let_next_start(OVERLAPS)
    HALF: tl.constexpr = ROPE_WIDTH // 2
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_DIM)[None, :]
    is_token, turning = token < tl.load(count), tl.maximum(dims - ROPE_START, 0)
    table = cos_sin + tl.load(positions + token, is_token, 0).to(tl.int64) * (ROPE_WIDTH + SCALES)
    angles = table + (turning // 2 if INTERLEAVED else turning) % HALF
    cosines, sines, slot = tl.load(angles), tl.load(angles + HALF), tl.load(slots + token, is_token, 0)
    wait(OVERLAPS)
    if is_token:
        heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        inside = (heads < ALL_HEADS) & (dims < DIM)
        rotates = inside & (heads < QUERY_HEADS + KV_HEADS) & (dims >= ROPE_START) & (turning < ROPE_WIDTH)
        DISTANCE: tl.constexpr = 1 if INTERLEAVED else HALF
        is_low = turning // DISTANCE % 2 == 0
        source = qkv + token * STRIDE + heads * DIM + dims
        own = tl.load(source, inside, 0.0).to(tl.float32)
        other = tl.load(source + tl.where(is_low, DISTANCE, -DISTANCE), rotates, 0.0).to(tl.float32)
        result = tl.where(rotates, own * cosines + tl.where(is_low, -other, other) * sines, own)
        if SCALES:
            result *= tl.where(heads < QUERY_HEADS, tl.load(table + ROPE_WIDTH), 1.0)
        is_value = heads >= QUERY_HEADS + KV_HEADS
        if SPREAD_STAGES > 0:
            result = tl.where(is_value, result, hadamard(result, SPREAD_STAGES))
        tl.debug_barrier()
        store_rounded(source, result, inside & ~is_value)
        is_cached = (heads >= QUERY_HEADS) & (heads < ALL_HEADS)
        write(cache, heads - QUERY_HEADS, slot, dims, is_cached, result, SLOTS, DIM, EXPONENT_BITS)
