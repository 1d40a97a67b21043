"""LoRA's two thin products. A program has a tile of tokens, and takes each of their adapters in turn."""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.overlap import count_after_wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def _tokens(count, adapters, TILE_TOKENS, OVERLAPS):
    """A column of the program's tokens, and one of their adapters."""
    tokens = tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]
    return tokens, tl.load(adapters + tokens, tokens < count_after_wait(count, OVERLAPS), -1)


@triton.jit
def project_down(
    count, adapters, x, ranks, down, low,
    MOST_RANK: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_RANKS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    MATRIX_UNIT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    tokens, own = _tokens(count, adapters, TILE_TOKENS, OVERLAPS)
    first_rank = tl.program_id(1) * TILE_RANKS
    rows, adapter = first_rank + tl.arange(0, TILE_RANKS), tl.max(own)
    while adapter >= 0:
        rank = tl.load(ranks + adapter)
        if first_rank < rank:
            sums = tl.zeros((TILE_TOKENS, TILE_RANKS), tl.float32)
            source = down + (adapter.to(tl.int64) * MOST_RANK + rows[:, None]) * WIDTH
            for first in range(0, WIDTH, TILE_COLUMNS):
                columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
                inside = columns < WIDTH
                inputs = tl.load(x + tokens * STRIDE + columns, (own == adapter) & inside, 0.0).to(tl.float32)
                weights = tl.load(source + columns, (rows[:, None] < rank) & inside, 0.0).to(tl.float32)
                if MATRIX_UNIT:
                    sums = tl.dot(inputs, tl.trans(weights), sums, input_precision=PRECISION)
                else:
                    sums += tl.sum(inputs * weights, 1)[None, :]
            is_wanted = (own == adapter) & (rows[None, :] < rank)
            tl.store(low + tokens * MOST_RANK + rows[None, :], sums, is_wanted)
        adapter = tl.max(tl.where(own < adapter, own, -1))


@triton.jit
def project_up(
    count, adapters, low, ranks, up, out,
    MOST_RANK: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_RANKS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    MATRIX_UNIT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    tokens, own = _tokens(count, adapters, TILE_TOKENS, OVERLAPS)
    columns, adapter = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :], tl.max(own)
    while adapter >= 0:
        rank = tl.load(ranks + adapter)
        sums = tl.zeros((TILE_TOKENS, TILE_COLUMNS), tl.float32)
        for first in range(0, rank, TILE_RANKS):
            rows = first + tl.arange(0, TILE_RANKS)
            is_held = (own == adapter) & (rows[None, :] < rank)
            inputs = tl.load(low + tokens * MOST_RANK + rows[None, :], is_held, 0.0)
            source = up + (adapter.to(tl.int64) * MOST_RANK + rows[:, None]) * WIDTH + columns
            weights = tl.load(source, (rows[:, None] < rank) & (columns < WIDTH), 0.0).to(tl.float32)
            if MATRIX_UNIT:
                sums = tl.dot(inputs, weights, sums, input_precision=PRECISION)
            else:
                sums += tl.sum(tl.reshape(inputs, (TILE_RANKS, 1)) * weights, 0)[None, :]
        target, inside = out + tokens * STRIDE + columns, (own == adapter) & (columns < WIDTH) & (rank > 0)
        sums += tl.load(target, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # where threads share an element, all must have read it
        store_rounded(target, sums, inside)
        adapter = tl.max(tl.where(own < adapter, own, -1))
