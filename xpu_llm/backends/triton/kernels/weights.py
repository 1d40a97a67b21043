"""Products with packed weights, and the embedding. ../packing.py describes the layout.

BITS is 4 or 8 for integer codes, which come in 32-bit words, and 0 for floats.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.rounding import store_rounded

GROUP_SIZE = tl.constexpr(32)


@triton.jit
def _load_words(codes, scales, rows, first, ROWS, COLUMNS, BITS, TILE_COLUMNS):
    """The words of some rows from column `first` on, and each word's scale. Outside, the scale is 0."""
    WORDS_PER_ROW: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE * BITS
    at = first // (32 // BITS) + tl.arange(0, TILE_COLUMNS * BITS // 32)[None, :]
    inside = (rows[:, None] < ROWS) & (at < WORDS_PER_ROW)
    # One word per thread, like the activations that it meets. Wider loads would be dealt out anew
    # through shared memory.
    pointers = tl.max_contiguous(codes + rows[:, None].to(tl.int64) * WORDS_PER_ROW + at, (1, 1))
    # A group takes as many words as a code takes bits.
    scale = tl.load(scales + at // BITS * ROWS + rows[:, None], inside, 0.0)
    return tl.load(pointers, inside, 0), scale.to(tl.float32)


@triton.jit
def _raised_codes(words, BITS):
    """[row, word, code]: each signed code plus 1.5 * 2**BITS.

    That is the float whose mantissa starts with the stored code, which costs less than converting.
    """
    from_top = 32 - BITS - BITS * tl.arange(0, 32 // BITS)[None, None, :]
    mantissas = words[:, :, None] << from_top >> 9 & ((1 << BITS) - 1 << 23 - BITS)
    return (mantissas | 127 + BITS << 23).to(tl.float32, bitcast=True)


@triton.jit
def _load_tile(codes, scales, rows, first, ROWS, COLUMNS, BITS, TILE_COLUMNS):
    if BITS == 0:
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = (rows[:, None] < ROWS) & (columns < COLUMNS)
        tile = tl.load(codes + rows[:, None].to(tl.int64) * COLUMNS + columns, inside, 0.0)
    else:
        words, scale = _load_words(codes, scales, rows, first, ROWS, COLUMNS, BITS, TILE_COLUMNS)
        values = (_raised_codes(words, BITS) - 1.5 * (1 << BITS)) * scale[:, :, None]
        tile = tl.reshape(values, (rows.shape[0], TILE_COLUMNS))
    return tile


@triton.jit
def _store_product(total, bias, out, tokens, rows, inside, ROWS, ACCUMULATE):
    target = out + tokens.to(tl.int64) * ROWS + rows
    if bias is not None:
        total += tl.load(bias + rows, rows < ROWS, 0.0)
    if ACCUMULATE:
        total += tl.load(target, inside, 0.0).to(tl.float32)
    store_rounded(target, total, inside)


@triton.jit
def embed(
    count, token_ids, codes, scales, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    token, first = tl.program_id(0), tl.program_id(1) * TILE_COLUMNS
    if token < tl.load(count):
        row = tl.load(token_ids + token + tl.arange(0, 1))
        values = _load_tile(codes, scales, row, first, ROWS, COLUMNS, BITS, TILE_COLUMNS)
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        store_rounded(out + token.to(tl.int64) * COLUMNS + columns, values.to(tl.float32), columns < COLUMNS)


@triton.jit
def linear_few(
    count, x, codes, scales, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """One token per program, by multiplying and summing: it needs no matrix unit.

    Tokens are the grid's fastest axis, so the programs that read the same weights run together.
    """
    token, rows = tl.program_id(0), tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    if token < tl.load(count):
        x += token.to(tl.int64) * COLUMNS
        PER_LANE: tl.constexpr = 8 if BITS == 0 else 32 // BITS
        LANES: tl.constexpr = TILE_COLUMNS // PER_LANE
        offsets = tl.arange(0, LANES)[None, :, None] * PER_LANE + tl.arange(0, PER_LANE)[None, None, :]
        total = tl.zeros((TILE_ROWS, LANES), tl.float32)
        for first in range(0, COLUMNS, TILE_COLUMNS):
            columns = first + offsets
            inputs = tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32)
            if BITS == 0:
                inside = (rows[:, None, None] < ROWS) & (columns < COLUMNS)
                tile = tl.load(codes + rows[:, None, None].to(tl.int64) * COLUMNS + columns, inside, 0.0)
                total += tl.sum(tile.to(tl.float32) * inputs, 2)
            else:
                words, scale = _load_words(codes, scales, rows, first, ROWS, COLUMNS, BITS, TILE_COLUMNS)
                raised = tl.sum(_raised_codes(words, BITS) * inputs, 2)
                total += (raised - 1.5 * (1 << BITS) * tl.sum(inputs, 2)) * scale
        _store_product(tl.sum(total, 1), bias, out, token, rows, rows < ROWS, ROWS, ACCUMULATE)


@triton.jit
def linear_many(
    count, x, codes, scales, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, ACCUMULATE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """On the matrix unit. Weights become the activations' type in registers, a tile at a time."""
    first_token, token_count = tl.program_id(0) * TILE_TOKENS, tl.load(count)
    if first_token < token_count:
        tokens = first_token + tl.arange(0, TILE_TOKENS)[:, None]
        rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        x_rows = x + tokens.to(tl.int64) * COLUMNS
        total = tl.zeros((TILE_TOKENS, TILE_ROWS), tl.float32)
        for first in range(0, COLUMNS, TILE_COLUMNS):
            columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
            inputs = tl.load(x_rows + columns, (tokens < token_count) & (columns < COLUMNS), 0.0)
            tile = _load_tile(codes, scales, rows, first, ROWS, COLUMNS, BITS, TILE_COLUMNS)
            total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total, input_precision="ieee")
        inside = (tokens < token_count) & (rows[None, :] < ROWS)
        _store_product(total, bias, out, tokens, rows[None, :], inside, ROWS, ACCUMULATE)
