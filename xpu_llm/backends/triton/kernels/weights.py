"""Matmuls with packed weights, and the embedding. ../packing.py describes the layout.

BITS is 0 for floats.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.codes import ROTATED, load_levels
from xpu_llm.backends.triton.kernels.halves import multiply_halves
from xpu_llm.backends.triton.kernels.overlap import count_after_wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def _load_tile(
    values, high_bits, scales, minimums, rows, first,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
):  # fmt: skip
    if BITS == 0:
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = (rows[:, None] < ROWS) & (columns < COLUMNS)
        tile = tl.load(values + rows[:, None].to(tl.int64) * COLUMNS + columns, inside, 0.0)
    else:
        levels, factor, term = load_levels(
            values, high_bits, scales, minimums, rows, first,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
        )  # fmt: skip
        tile = tl.reshape(levels * factor[:, :, None] + term[:, :, None], (rows.shape[0], TILE_COLUMNS))
    return tile


@triton.jit
def multiply_one(
    x, values, high_bits, scales, minimums, rows,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
):  # fmt: skip
    """Some rows times one token, by multiplying and summing: it needs no matrix unit."""
    PER_LANE: tl.constexpr = 4 if BITS == 8 else 8
    LANES: tl.constexpr = TILE_COLUMNS // PER_LANE
    offsets = tl.arange(0, LANES)[None, :, None] * PER_LANE + tl.arange(0, PER_LANE)[None, None, :]
    total = tl.zeros((rows.shape[0], LANES), tl.float32)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        columns = first + offsets
        inputs = tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32)
        if BITS == 0:
            inside = (rows[:, None, None] < ROWS) & (columns < COLUMNS)
            tile = tl.load(values + rows[:, None, None].to(tl.int64) * COLUMNS + columns, inside, 0.0)
            total += tl.sum(tile.to(tl.float32) * inputs, 2)
        else:
            levels, factor, term = load_levels(
                values, high_bits, scales, minimums, rows, first,
                ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
            )  # fmt: skip
            total += tl.sum(levels * inputs, 2) * factor
            if (LEVELS is None or LEVELS == ROTATED) and EXPONENT_BITS == 0:
                total += tl.sum(inputs, 2) * term
    return tl.sum(total, 1)


@triton.jit
def _row_of(x, tokens, PLACE, COLUMNS):
    return x + tl.sum(tl.where(tl.arange(0, 4)[:, None] == PLACE, tokens, 0)).to(tl.int64) * COLUMNS


@triton.jit
def _products(x, columns, tile, COLUMNS, TILE_COLUMNS):
    is_whole: tl.constexpr = COLUMNS % TILE_COLUMNS == 0  # a mask costs a branch
    inputs = tl.load(x + columns) if is_whole else tl.load(x + columns, columns < COLUMNS, 0.0)
    return tl.sum(tile.to(tl.float32) * inputs.to(tl.float32), 2)


@triton.jit
def _multiply_four(
    x, tokens, values, high_bits, scales, minimums, rows,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
):  # fmt: skip
    """As `multiply_one`, with each weight unpacked once for four tokens.

    They are spelt out: with an axis for the tokens, Intel's compiler spills registers.
    """
    PER_LANE: tl.constexpr = 4 if BITS == 8 else 8
    LANES: tl.constexpr = TILE_COLUMNS // PER_LANE
    offsets = tl.arange(0, LANES)[None, :, None] * PER_LANE + tl.arange(0, PER_LANE)[None, None, :]
    x0, x1 = _row_of(x, tokens, 0, COLUMNS), _row_of(x, tokens, 1, COLUMNS)
    x2, x3 = _row_of(x, tokens, 2, COLUMNS), _row_of(x, tokens, 3, COLUMNS)
    total0 = tl.zeros((rows.shape[0], LANES), tl.float32)
    total1, total2, total3 = total0, total0, total0
    for first in range(0, COLUMNS, TILE_COLUMNS):
        columns = first + offsets
        if BITS == 0:
            inside = (rows[:, None, None] < ROWS) & (columns < COLUMNS)
            tile = tl.load(values + rows[:, None, None].to(tl.int64) * COLUMNS + columns, inside, 0.0)
        else:
            levels, factor, term = load_levels(
                values, high_bits, scales, minimums, rows, first,
                ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
            )  # fmt: skip
            tile = levels * factor[:, :, None] + term[:, :, None]
        total0 += _products(x0, columns, tile, COLUMNS, TILE_COLUMNS)
        total1 += _products(x1, columns, tile, COLUMNS, TILE_COLUMNS)
        total2 += _products(x2, columns, tile, COLUMNS, TILE_COLUMNS)
        total3 += _products(x3, columns, tile, COLUMNS, TILE_COLUMNS)
    places = tl.arange(0, 4)[:, None]
    lower = tl.where(places == 0, tl.sum(total0, 1)[None, :], tl.sum(total1, 1)[None, :])
    upper = tl.where(places == 2, tl.sum(total2, 1)[None, :], tl.sum(total3, 1)[None, :])
    return tl.where(places < 2, lower, upper)


@triton.jit
def multiply_many(
    x, tokens, is_token, values, high_bits, scales, minimums, rows,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
    MATRIX_UNIT, IN_HALVES,
):  # fmt: skip
    """For the matrix unit, weights become the activations' type in registers, a tile at a time."""
    if IN_HALVES:
        total = multiply_halves(
            x + tokens.to(tl.int64) * COLUMNS, is_token, values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, LEVELS == ROTATED, TILE_COLUMNS,
        )  # fmt: skip
    elif MATRIX_UNIT:
        x_rows = x + tokens.to(tl.int64) * COLUMNS
        total = tl.zeros((x_rows.shape[0], rows.shape[0]), tl.float32)
        for first in range(0, COLUMNS, TILE_COLUMNS):
            columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
            inputs = tl.load(x_rows + columns, is_token & (columns < COLUMNS), 0.0)
            tile = _load_tile(
                values, high_bits, scales, minimums, rows, first,
                ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
            )  # fmt: skip
            total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total, input_precision="ieee")
    else:
        total = _multiply_four(
            x, tl.where(is_token, tokens, 0), values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
        )  # fmt: skip
    return total


@triton.jit
def _store_matmul(total, bias, out, tokens, rows, inside, ROWS, OUT_STRIDE, ACCUMULATE):
    target = out + tokens.to(tl.int64) * OUT_STRIDE + rows
    if bias is not None:
        total += tl.load(bias + rows, rows < ROWS, 0.0)
    if ACCUMULATE:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    store_rounded(target, total, inside)


@triton.jit
def embed(
    count, token_ids, values, high_bits, scales, minimums, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    EXPONENT_BITS: tl.constexpr, LEVELS: tl.constexpr, SUPER_BLOCK: tl.constexpr,
    SCALE: tl.constexpr, FIRST_TOKEN: tl.constexpr,
    TILE_COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    token, first = tl.program_id(0), tl.program_id(1) * TILE_COLUMNS
    if token < count_after_wait(count, OVERLAPS):
        wanted = tl.load(token_ids + token + tl.arange(0, 1)) - FIRST_TOKEN
        row = tl.minimum(tl.maximum(wanted, 0), ROWS - 1)
        tile = _load_tile(
            values, high_bits, scales, minimums, row, first,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
        )  # fmt: skip
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        scaled = tile.to(tl.float32) * SCALE
        is_written = (columns < COLUMNS) & (row == wanted)[:, None]
        store_rounded(out + token.to(tl.int64) * COLUMNS + columns, scaled, is_written)


@triton.jit
def linear_few(
    count, x, values, high_bits, scales, minimums, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    EXPONENT_BITS: tl.constexpr, LEVELS: tl.constexpr, SUPER_BLOCK: tl.constexpr,
    OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Tokens are the grid's fastest axis, so the programs that read the same weights run together."""
    token, rows = tl.program_id(0), tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    if token < count_after_wait(count, OVERLAPS):
        total = multiply_one(
            x + token.to(tl.int64) * COLUMNS, values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
        )  # fmt: skip
        _store_matmul(total, bias, out, token, rows, rows < ROWS, ROWS, OUT_STRIDE, ACCUMULATE)


@triton.jit
def linear_many(
    count, x, values, high_bits, scales, minimums, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    EXPONENT_BITS: tl.constexpr, LEVELS: tl.constexpr, SUPER_BLOCK: tl.constexpr,
    OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, MATRIX_UNIT: tl.constexpr,
    IN_HALVES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    first_token, token_count = tl.program_id(0) * TILE_TOKENS, count_after_wait(count, OVERLAPS)
    if first_token < token_count:
        tokens = first_token + tl.arange(0, TILE_TOKENS)[:, None]
        rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        total = multiply_many(
            x, tokens, tokens < token_count, values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
            MATRIX_UNIT, IN_HALVES,
        )  # fmt: skip
        inside = (tokens < token_count) & (rows[None, :] < ROWS)
        _store_matmul(total, bias, out, tokens, rows[None, :], inside, ROWS, OUT_STRIDE, ACCUMULATE)
