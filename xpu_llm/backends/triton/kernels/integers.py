"""One token times integer weights, in integers. That takes far fewer instructions than floats do.

A word is 8 columns of a row, or 4 of 8 bits, and a lane is the four words that a thread loads together.
A word's codes become bytes: its even columns, and then its odd ones. Each two bytes meet a pair of 16-bit
activations, which prepare.py has laid out as [pair, word].
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.overlap import let_next_start, wait
from xpu_llm.backends.triton.kernels.ptx import add_two_products, move_odd_codes
from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def _add_four_products(total, pairs, codes):
    return add_two_products(add_two_products(total, pairs[0], codes, False), pairs[1], codes, True)


@triton.jit
def _load_plane(plane, rows, words, WORDS, WIDTH):
    """WIDTH bytes for each word."""
    kind: tl.constexpr = tl.int32 if WIDTH == 4 else (tl.uint16 if WIDTH == 2 else tl.uint8)
    pointers = plane.to(tl.pointer_type(kind), bitcast=True) + rows.to(tl.int64) * WORDS + words
    # Four to a thread in every plane. Wider loads would be dealt out anew through shared memory.
    held = tl.load(tl.max_contiguous(pointers, (1, 4)), words < WORDS, 0, eviction_policy="evict_first")
    return held.to(tl.int32)


@triton.jit
def _bytes(fields, WIDTH):
    """Of eight fields of that width: the even ones, and the odd ones."""
    if WIDTH == 1:
        fields = (fields | fields << 12) & 0x000F000F
        fields |= fields << 6
    elif WIDTH == 2:
        fields = (fields | fields << 8) & 0x00FF00FF
        fields |= fields << 4
    MASK: tl.constexpr = ((1 << WIDTH) - 1) * 0x01010101
    return fields & MASK, fields >> WIDTH & MASK


@triton.jit
def _load_inputs(pairs, steps, first, WORDS, BITS, LANES):
    """From the lane `first` on: each word's pairs, and each lane's step and sum."""
    words, lanes = 4 * first + tl.arange(0, 4 * LANES)[None, :], first + tl.arange(0, LANES)[None, :]
    pairs, inside = pairs + words, words < WORDS
    even = tl.load(pairs, inside, 0), tl.load(pairs + WORDS, inside, 0)
    odd = (
        even if BITS == 8 else (tl.load(pairs + 2 * WORDS, inside, 0), tl.load(pairs + 3 * WORDS, inside, 0))
    )
    steps, inside = tl.max_contiguous(steps + lanes, (1, 1)), lanes < WORDS // 4
    sums = tl.load(steps + WORDS // 4, inside, 0.0).to(tl.int32, bitcast=True)
    return even, odd, tl.load(steps, inside, 0.0), sums


@triton.jit
def _products(weights, inputs, BITS, IS_ROTATED, HAS_MINIMUM):
    """As [row, lane]."""
    low, high, scale, minimum = weights
    even_pairs, odd_pairs, step, sums = inputs
    if BITS == 8:
        products = _add_four_products(tl.zeros_like(low), even_pairs, low)
    else:
        LOW_BITS: tl.constexpr = 2 if BITS == 3 else 4
        even, odd = _bytes(low, LOW_BITS)
        if BITS > LOW_BITS:
            high_even, high_odd = _bytes(high, BITS - LOW_BITS)
            even, odd = even + (high_even << LOW_BITS), odd + (high_odd << LOW_BITS)
        if IS_ROTATED:
            even, odd = move_odd_codes(even, 1 << BITS - 2), move_odd_codes(odd, 1 << BITS - 2)
        products = _add_four_products(
            _add_four_products(tl.zeros_like(low), even_pairs, even), odd_pairs, odd
        )
    products = tl.sum(tl.reshape(products, (low.shape[0], low.shape[1] // 4, 4)), 2)
    if HAS_MINIMUM:
        result = (products * scale.to(tl.float32) + sums * minimum.to(tl.float32)) * step
    else:
        # Twice the zero, since a rotated format's lies between two integers.
        ZEROS: tl.constexpr = (5 << BITS - 2) - 1 if IS_ROTATED else 1 << BITS
        result = (2 * products - ZEROS * sums).to(tl.float32) * (0.5 * step) * scale.to(tl.float32)
    return result


@triton.jit
def _load_weights(values, high_bits, scales, minimums, rows, first, ROWS, WORDS, BITS, GROUP_SIZE, LANES):
    """From the lane `first` on. What a format lacks is a placeholder."""
    words, lanes = 4 * first + tl.arange(0, 4 * LANES)[None, :], first + tl.arange(0, LANES)[None, :]
    LOW_BITS: tl.constexpr = 2 if BITS == 3 else 4
    low = _load_plane(values, rows, words, WORDS, LOW_BITS)
    high = 0 if high_bits is None else _load_plane(high_bits, rows, words, WORDS, BITS - LOW_BITS)
    groups, inside = lanes // (GROUP_SIZE // (16 if BITS == 8 else 32)) * ROWS + rows, lanes < WORDS // 4
    minimum = 0 if minimums is None else tl.load(minimums + groups, inside, 0.0)
    return low, high, tl.load(scales + groups, inside, 0.0), minimum


@triton.jit
def linear_integers(
    count, prepared, steps, values, high_bits, scales, minimums, bias, out,
    ROWS: tl.constexpr, PADDED: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    IS_ROTATED: tl.constexpr, OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    TILE_ROWS: tl.constexpr, LANES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Weights are loaded a turn ahead, the first ones while the kernels before this one still run."""
    let_next_start(OVERLAPS)
    WORDS: tl.constexpr = PADDED // (4 if BITS == 8 else 8)
    token, own_rows = tl.program_id(0), tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = (own_rows if ROWS % TILE_ROWS == 0 else tl.minimum(own_rows, ROWS - 1))[:, None]
    ahead = _load_weights(values, high_bits, scales, minimums, rows, 0, ROWS, WORDS, BITS, GROUP_SIZE, LANES)
    start = 0.0 if bias is None else tl.load(bias + own_rows, own_rows < ROWS, 0.0)
    wait(OVERLAPS)
    token_count, out = tl.load(count), out + token.to(tl.int64) * OUT_STRIDE + own_rows
    old = tl.load(out, own_rows < ROWS, 0.0) if ACCUMULATE else 0.0
    pairs = prepared.to(tl.pointer_type(tl.int32), bitcast=True) + token * (PADDED // 2)
    steps += token * (WORDS // 2)
    total = tl.zeros((TILE_ROWS, LANES), tl.float32)
    for first in tl.static_range(0, WORDS // 4, LANES):
        weights, inputs = ahead, _load_inputs(pairs, steps, first, WORDS, BITS, LANES)
        if first + LANES < WORDS // 4:
            ahead = _load_weights(
                values, high_bits, scales, minimums, rows, first + LANES, ROWS, WORDS, BITS, GROUP_SIZE, LANES
            )
        total += _products(weights, inputs, BITS, IS_ROTATED, minimums is not None)
    # A token beyond the count was computed from stale bytes, since a branch would hold up the loads.
    store_rounded(out, tl.sum(total, 1) + start + old, (token < token_count) & (own_rows < ROWS))
