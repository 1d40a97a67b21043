"""From packed codes to their levels, in registers. ../packing.py describes the layout.

A lane is the columns of one row whose codes one thread loads together: 8, or 4 of 8 bits.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.super_blocks import load_super_blocks

ROTATED = tl.constexpr(-1)  # as LEVELS: they follow from the codes, as in quant/levels.py


@triton.jit
def _load_fields(plane, rows, lanes, inside, LANES_PER_ROW, PER_LANE, WIDTH):
    """[row, lane, column] from a plane of WIDTH bits per code."""
    LANES_PER_WORD: tl.constexpr = 32 // (PER_LANE * WIDTH)
    # One word per thread, like the activations that it meets. Wider loads would be dealt out anew
    # through shared memory.
    pointers = plane + rows.to(tl.int64) * (LANES_PER_ROW // LANES_PER_WORD) + lanes // LANES_PER_WORD
    words = tl.load(tl.max_contiguous(pointers, (1, 1)), inside, 0)
    if LANES_PER_WORD > 1:
        words = words >> lanes % LANES_PER_WORD * (PER_LANE * WIDTH)
    return words[:, :, None] >> WIDTH * tl.arange(0, PER_LANE)[None, None, :] & (1 << WIDTH) - 1


@triton.jit
def _level(LEVELS, CODE):
    """LEVELS is the bytes of a float32 table as one integer: older compilers cannot index a tuple."""
    return tl.full((1, 1, 1), LEVELS >> 32 * CODE & 0xFFFFFFFF, tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _one_of_four(codes, LEVELS, FIRST):
    odd = codes & 1 == 1
    lower = tl.where(odd, _level(LEVELS, FIRST + 1), _level(LEVELS, FIRST))
    return tl.where(
        codes & 2 == 2, tl.where(odd, _level(LEVELS, FIRST + 3), _level(LEVELS, FIRST + 2)), lower
    )


@triton.jit
def _look_up(codes, LEVELS, BITS):
    """By halving. A table in memory would cost an address and a load for each weight."""
    levels = tl.where(codes & 4 == 4, _one_of_four(codes, LEVELS, 4), _one_of_four(codes, LEVELS, 0))
    if BITS == 4:
        upper = tl.where(codes & 4 == 4, _one_of_four(codes, LEVELS, 12), _one_of_four(codes, LEVELS, 8))
        levels = tl.where(codes & 8 == 8, upper, levels)
    return levels


@triton.jit
def load_levels(
    values, high_bits, scales, minimums, rows, first,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
):  # fmt: skip
    """Levels as [row, lane, column] from column `first` on, and a factor and a term as [row, lane].

    A weight is level * factor + term. Outside the matrix, both are 0.
    """
    if SUPER_BLOCK is None:
        levels, factor, term = _load_planes(
            values, high_bits, scales, minimums, rows, first,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, TILE_COLUMNS,
        )  # fmt: skip
    else:
        codes, factor, term = load_super_blocks(
            values, high_bits, scales, rows, first, ROWS, COLUMNS, BITS, GROUP_SIZE, SUPER_BLOCK, TILE_COLUMNS
        )
        levels = codes.to(tl.float32) if LEVELS is None else _look_up(codes, LEVELS, 4)
    return levels, factor, term


@triton.jit
def _load_planes(
    values, high_bits, scales, minimums, rows, first,
    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, TILE_COLUMNS,
):  # fmt: skip
    PER_LANE: tl.constexpr = 4 if BITS == 8 else 8
    LOW_BITS: tl.constexpr = 8 if BITS == 8 else (2 if BITS == 3 else 4)
    LANES_PER_ROW: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE * GROUP_SIZE // PER_LANE
    rows, lanes = rows[:, None], first // PER_LANE + tl.arange(0, TILE_COLUMNS // PER_LANE)[None, :]
    inside = (rows < ROWS) & (lanes < LANES_PER_ROW)
    codes = _load_fields(values, rows, lanes, inside, LANES_PER_ROW, PER_LANE, LOW_BITS)
    if BITS > LOW_BITS:
        codes |= (
            _load_fields(high_bits, rows, lanes, inside, LANES_PER_ROW, PER_LANE, BITS - LOW_BITS) << LOW_BITS
        )
    groups = lanes // (GROUP_SIZE // PER_LANE) * ROWS + rows
    if EXPONENT_BITS == 8:  # of the scales, which are a byte for each half of a group
        exponents = tl.load(scales.to(tl.pointer_type(tl.int16), bitcast=True) + groups, inside, 0).to(
            tl.int32
        )
        factor = ((exponents >> lanes // 4 % 2 * 8 & 0xFF) << 23).to(tl.float32, bitcast=True)
    else:
        factor = tl.load(scales + groups, inside, 0.0).to(tl.float32)
    term = tl.zeros_like(factor)
    if LEVELS == ROTATED:
        codes += (codes & 1) << BITS - 2
        levels = (codes << 22 - BITS | 128 + BITS << 23).to(
            tl.float32, bitcast=True
        )  # as for integers, below
        term = factor * -((2 << BITS) + ((5 << BITS - 2) - 1) / 2)
    elif LEVELS is not None:
        levels = _look_up(codes, LEVELS, BITS)
    elif EXPONENT_BITS > 0:
        # As the float16 with the same sign, exponent field and mantissa.
        SIGN: tl.constexpr = 1 << BITS - 1
        halves = (codes & SIGN) << 16 - BITS | (codes & SIGN - 1) << 11 + EXPONENT_BITS - BITS
        levels = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        factor *= 2.0 ** (15 - (30 if EXPONENT_BITS == 5 else (1 << EXPONENT_BITS) - 1))
    else:
        # The float whose mantissa starts with the code is 2**BITS too large, and cheaper than converting.
        levels = (codes << 23 - BITS | 127 + BITS << 23).to(tl.float32, bitcast=True)
        if minimums is None:
            term = factor * (-1.5 * (1 << BITS))
        else:
            levels -= 1 << BITS
            term = tl.load(minimums + groups, inside, 0.0).to(tl.float32)
    return levels, factor, term
