"""Many tokens times integer weights, which become float16 on their way to the matrix unit.

The codes are loaded as bytes. NVIDIA's compiler then fetches them ahead, and unpacks them two at a time in
the registers that the matrix unit reads.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.ptx import nibbles_as_halves


@triton.jit
def _half(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _bytes(plane, rows, first, ROWS, PADDED, WIDTH, TILE_COLUMNS):
    """Of a plane with WIDTH bits for each column."""
    at = first // (8 // WIDTH) + tl.arange(0, TILE_COLUMNS * WIDTH // 8)[None, :]
    pointers = (
        plane.to(tl.pointer_type(tl.uint8), bitcast=True) + rows.to(tl.int64) * (PADDED * WIDTH // 8) + at
    )
    return tl.load(pointers, (rows < ROWS) & (at < PADDED * WIDTH // 8), 0)


@triton.jit
def _halved(fields, WIDTH):
    """Twice as many fields, of that width."""
    return tl.reshape(tl.join(fields, fields >> WIDTH), (fields.shape[0], 2 * fields.shape[1]))


@triton.jit
def _pairs(plane, rows, first, ROWS, PADDED, WIDTH, TILE_COLUMNS):
    """A word for each two columns, with a field in either half."""
    fields = _bytes(plane, rows, first, ROWS, PADDED, WIDTH, TILE_COLUMNS).to(tl.int32)
    if WIDTH < 4:
        fields = _halved(fields, 4)
    if WIDTH < 2:
        fields = _halved(fields, 2)
    return (fields | fields << 16 - WIDTH) & ((1 << WIDTH) - 1) * 0x10001


@triton.jit
def _levels(values, high_bits, rows, first, ROWS, PADDED, BITS, IS_ROTATED, TILE_COLUMNS):
    """Unsigned, and 1024 too large: that is the float16 whose mantissa they are."""
    LOW_BITS: tl.constexpr = 2 if BITS == 3 else 4
    if BITS == 8:
        halves = _half(_bytes(values, rows, first, ROWS, PADDED, 8, TILE_COLUMNS).to(tl.uint16) | 0x6400)
    else:
        if BITS == 4:
            pairs = nibbles_as_halves(_bytes(values, rows, first, ROWS, PADDED, 4, TILE_COLUMNS), IS_ROTATED)
        else:
            pairs = _pairs(values, rows, first, ROWS, PADDED, LOW_BITS, TILE_COLUMNS) | 0x64006400
            pairs += _pairs(high_bits, rows, first, ROWS, PADDED, BITS - LOW_BITS, TILE_COLUMNS) << LOW_BITS
            if IS_ROTATED:
                pairs += (pairs & 0x10001) << BITS - 2
        halves = tl.join(_half(pairs), _half(pairs >> 16))
    return tl.reshape(halves, (rows.shape[0], TILE_COLUMNS // 32, 32))


@triton.jit
def _header(plane, rows, first, ROWS, GROUPS, GROUP_SIZE, BLOCKS):
    """The scales or minimums from column `first` on, for each row and each 32 columns."""
    groups = (first // 32 + tl.arange(0, BLOCKS)[None, :]) // (GROUP_SIZE // 32)
    return (
        0 if plane is None else tl.load(plane + groups * ROWS + rows, (rows < ROWS) & (groups < GROUPS), 0.0)
    )


@triton.jit
def multiply_halves(
    x_rows, is_token, values, high_bits, scales, minimums, rows,
    ROWS, COLUMNS, BITS, GROUP_SIZE, IS_ROTATED, TILE_COLUMNS,
):  # fmt: skip
    GROUPS: tl.constexpr = (COLUMNS + GROUP_SIZE - 1) // GROUP_SIZE
    BLOCKS: tl.constexpr = TILE_COLUMNS // 32
    total, rows = tl.zeros((x_rows.shape[0], rows.shape[0]), tl.float32), rows[:, None]
    # Headers are loaded a turn ahead, which the compiler does not do for so few bytes.
    scale = _header(scales, rows, 0, ROWS, GROUPS, GROUP_SIZE, BLOCKS)
    minimum = _header(minimums, rows, 0, ROWS, GROUPS, GROUP_SIZE, BLOCKS)
    for first in range(0, COLUMNS, TILE_COLUMNS):
        own_scale, own_minimum = scale[:, :, None], minimum
        scale = _header(scales, rows, first + TILE_COLUMNS, ROWS, GROUPS, GROUP_SIZE, BLOCKS)
        minimum = _header(minimums, rows, first + TILE_COLUMNS, ROWS, GROUPS, GROUP_SIZE, BLOCKS)
        levels = _levels(
            values, high_bits, rows, first, ROWS, GROUPS * GROUP_SIZE, BITS, IS_ROTATED, TILE_COLUMNS
        )
        if minimums is not None:
            tile = (levels - 1024) * own_scale + own_minimum[:, :, None]
        elif IS_ROTATED:  # its zero lies between two integers, which float16 lacks above 1024
            tile = (levels - (1024 + (5 << BITS - 3)) + 0.5) * own_scale
        else:
            tile = (levels - (1024 + (1 << BITS - 1))) * own_scale
        columns = first + tl.arange(0, TILE_COLUMNS)[None, :]
        inputs = tl.load(x_rows + columns, is_token & (columns < COLUMNS), 0.0)
        tile = tl.reshape(tile, (rows.shape[0], TILE_COLUMNS))
        total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total)
    return total
