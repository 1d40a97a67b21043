"""The ops that treat each token's row by itself."""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def gather_rows(count, indices, x, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < tl.load(count):
        source = x + tl.load(indices + row).to(tl.int64) * WIDTH
        tl.store(out + row * WIDTH + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit
def norm(count, x, weight, out, EPSILON: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(count):
        squares = tl.zeros((TILE,), tl.float32)
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            squares += values * values
        scale = 1.0 / tl.sqrt(tl.sum(squares) / WIDTH + EPSILON)
        for first in range(0, WIDTH, TILE):
            columns = first + tl.arange(0, TILE)
            values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
            normed = values * scale * tl.load(weight + columns, columns < WIDTH, 0.0)
            store_rounded(out + row * WIDTH + columns, normed, columns < WIDTH)


@triton.jit
def gated_activation(count, gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < tl.load(count):
        gates = gate_up + row * 2 * WIDTH + columns
        gate = tl.load(gates, columns < WIDTH, 0.0).to(tl.float32)
        up = tl.load(gates + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
        decay = tl.exp(-tl.abs(gate))  # the sigmoid from this cannot overflow
        sigmoid = tl.where(gate < 0, decay, 1.0) / (1.0 + decay)
        store_rounded(out + row * WIDTH + columns, gate * sigmoid * up, columns < WIDTH)


@triton.jit
def rope_store(
    count, positions, slots, cos_sin, qkv, cache,
    QUERY_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SLOTS: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    """A row's heads are its queries, keys and values; the last two kinds lie in the cache in that order."""
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(count):
        HEADS: tl.constexpr = QUERY_HEADS + 2 * KV_HEADS
        heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
        pairs = tl.arange(0, TILE_PAIRS)[None, :]
        inside = (heads < HEADS) & (pairs < DIM // 2)
        source = qkv + (token * HEADS + heads) * DIM + pairs
        low = tl.load(source, inside, 0.0).to(tl.float32)
        high = tl.load(source + DIM // 2, inside, 0.0).to(tl.float32)
        angles = cos_sin + tl.load(positions + token) * DIM + pairs
        cos, sin = tl.load(angles, pairs < DIM // 2, 0.0), tl.load(angles + DIM // 2, pairs < DIM // 2, 0.0)
        rotates = heads < QUERY_HEADS + KV_HEADS
        new_low = tl.where(rotates, low * cos - high * sin, low)
        new_high = tl.where(rotates, high * cos + low * sin, high)
        # In place: where threads share an element, all must have read it before one writes it.
        tl.debug_barrier()
        store_rounded(source, new_low, inside & rotates)
        store_rounded(source + DIM // 2, new_high, inside & rotates)
        target = cache + ((heads - QUERY_HEADS).to(tl.int64) * SLOTS + tl.load(slots + token)) * DIM + pairs
        store_rounded(target, new_low, inside & (heads >= QUERY_HEADS))
        store_rounded(target + DIM // 2, new_high, inside & (heads >= QUERY_HEADS))
