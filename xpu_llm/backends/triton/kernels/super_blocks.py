"""The decoder of the formats with super-blocks, whose bytes quant/super_blocks.py describes.

A lane is 8 columns of a row. SUPER_BLOCK has the format's figures, a byte each, as ../packing.py lists them.
"""

import triton
import triton.language as tl


@triton.jit
def _plane(words, lanes, inside, WIDTH):
    """A lane's codes in one of a block's planes, as [row, lane, column]."""
    quads, columns = lanes % 4 * 2, tl.arange(0, 8)[None, None, :]
    early = tl.load(words + quads % WIDTH, inside, 0) >> quads // WIDTH * WIDTH
    late = tl.load(words + (quads + 1) % WIDTH, inside, 0) >> (quads + 1) // WIDTH * WIDTH
    return tl.where(columns < 4, early[:, :, None], late[:, :, None]) >> columns % 4 * 8 & (1 << WIDTH) - 1


@triton.jit
def _field(halves, block, inside, FIELD_BITS):
    bit, field = block * FIELD_BITS, tl.zeros(halves.shape, tl.int32)
    halves = halves.to(tl.pointer_type(tl.uint16), bitcast=True) + bit // 16
    if FIELD_BITS > 0:
        field = tl.load(halves, inside, 0).to(tl.int32) >> bit % 16
        for later in tl.static_range(1, (FIELD_BITS + 29) // 16):
            is_needed = inside & (bit % 16 + FIELD_BITS > 16 * later)
            field |= tl.load(halves + later, is_needed, 0).to(tl.int32) << 16 * later - 16 << 16 - bit % 16
    return field & (1 << FIELD_BITS) - 1


@triton.jit
def _sizes(words, grid, highs, lanes, inside, GRID_COLUMNS, HIGH_BITS):
    """The numbers of a lane's sizes. Two entries of four columns, or one of eight, make a word."""
    place, columns = lanes % 4 * (8 // GRID_COLUMNS), tl.arange(0, 8)[None, None, :]
    lows, highs = tl.load(words + place // 4, inside, 0) >> place % 4 * 8, highs >> place * HIGH_BITS
    entries = tl.load(grid + (lows & 255 | (highs & (1 << HIGH_BITS) - 1) << 8)).to(tl.int32) & 0xFFFF
    if GRID_COLUMNS == 4:
        index = lows >> 8 & 255 | (highs >> HIGH_BITS & (1 << HIGH_BITS) - 1) << 8
        entries |= tl.load(grid + index).to(tl.int32) << 16
    WIDTH: tl.constexpr = 16 // GRID_COLUMNS
    shifts = columns // GRID_COLUMNS * 16 + columns % 2 * 8 + columns % GRID_COLUMNS // 2 * WIDTH
    return entries[:, :, None] >> shifts & (1 << WIDTH) - 1


@triton.jit
def load_super_blocks(
    values, grid, headers, rows, first, ROWS, COLUMNS, BITS, GROUP_SIZE, SUPER_BLOCK, TILE_COLUMNS
):
    """As `load_levels`, with the codes of a table in the place of its levels."""
    STEPS: tl.constexpr = SUPER_BLOCK & 255
    FIELD_BITS: tl.constexpr = SUPER_BLOCK >> 8 & 255
    SCALE_BITS: tl.constexpr = SUPER_BLOCK >> 16 & 255
    SCALES: tl.constexpr = SUPER_BLOCK >> 24 & 255
    PARTS: tl.constexpr = SUPER_BLOCK >> 32 & 255
    DIVISOR_BITS: tl.constexpr = SUPER_BLOCK >> 40 & 255
    ZERO: tl.constexpr = SUPER_BLOCK >> 48 & 255
    GRID_COLUMNS: tl.constexpr = SUPER_BLOCK >> 56 & 255
    HIGH_BITS: tl.constexpr = SUPER_BLOCK >> 64 & 255
    HAS_PARITY: tl.constexpr = SUPER_BLOCK >> 72 & 255
    DELTAS: tl.constexpr = SUPER_BLOCK >> 80 & 255
    BLOCKS: tl.constexpr = GROUP_SIZE // 32
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE

    rows, lanes = rows[:, None].to(tl.int64), first // 8 + tl.arange(0, TILE_COLUMNS // 8)[None, :]
    inside, blocks = (rows < ROWS) & (lanes < GROUPS * BLOCKS * 4), lanes // 4
    words = values + rows * (GROUPS * BLOCKS * BITS) + blocks * BITS
    header = headers + (rows * GROUPS + blocks // BLOCKS) * (STEPS + BLOCKS * FIELD_BITS // 16)
    field = _field(header + STEPS, blocks % BLOCKS, inside, FIELD_BITS)
    if GRID_COLUMNS == 0:
        LOW_BITS: tl.constexpr = 2 if BITS < 4 else 4
        codes = _plane(words, lanes, inside, LOW_BITS)
        if BITS > LOW_BITS:
            codes |= _plane(words + LOW_BITS, lanes, inside, BITS - LOW_BITS) << LOW_BITS
    else:
        if DELTAS > 0:
            signs = (field >> PARTS * SCALE_BITS + 4 * HIGH_BITS + lanes % 4 * DELTAS // 4 & 1)[:, :, None]
        else:
            word, columns = tl.load(words + (BITS - 1), inside, 0), tl.arange(0, 8)[None, None, :]
            if HAS_PARITY == 1:
                field |= (word >> 25 & 1 | word >> 26 & 2 | word >> 27 & 4 | word >> 28 & 8) << FIELD_BITS
                parity = word ^ word << 16
                parity ^= parity << 8
                word ^= (parity ^ parity << 1) & -0x56000000  # the parities' places
            signs = (word >> lanes % 4 * 2)[:, :, None] >> columns % 4 * 8 + columns // 4 & 1
        codes = (
            _sizes(words, grid, field >> PARTS * SCALE_BITS, lanes, inside, GRID_COLUMNS, HIGH_BITS)
            | signs << 3
        )

    part = lanes % 4 * PARTS // 4
    scale = field >> part * SCALE_BITS & (1 << SCALE_BITS) - 1
    if SCALES == 1:
        scale -= 1 << SCALE_BITS - 1
    elif SCALES == 2:
        scale = 2 * scale + 1
    elif SCALES == 3:
        below = tl.maximum((scale >> 3) - 1, 0)
        scale = scale - 8 * below << below
    factor = tl.load(header, inside, 0.0).to(tl.float32) * (1 / (1 << DIVISOR_BITS)) * scale.to(tl.float32)
    term = tl.zeros_like(factor)
    if STEPS == 2:
        minimum = field >> (PARTS + part) * SCALE_BITS & (1 << SCALE_BITS) - 1
        term = -tl.load(header + 1, inside, 0.0).to(tl.float32) * minimum.to(tl.float32)
    return codes - ZERO, factor, term
