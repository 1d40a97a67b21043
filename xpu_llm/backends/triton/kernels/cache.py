"""Reads and writes keys and values in the layout of backends/plain_cache.py.

A `head` counts through the keys' heads and then the values'. 8-bit floats come as bytes with their
EXPONENT_BITS, since not every GPU's compiler has their types.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.rounding import store_rounded, to_bfloat16


@triton.jit
def _places(cache, head, slots, SLOTS, DIM):
    """Where the vectors start, and where their scales are if they have any."""
    start = cache + head.to(tl.int64) * (SLOTS * (DIM + 2 if cache.dtype.element_ty == tl.int8 else DIM))
    scales = (start + SLOTS * DIM).to(tl.pointer_type(tl.int16), bitcast=True) + slots
    return start + slots.to(tl.int64) * DIM, scales


@triton.jit
def _widened(bfloat16_bits):
    return (bfloat16_bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def read(cache, head, slots, dims, wanted, SLOTS, DIM, EXPONENT_BITS):
    """`slots` and `wanted` are a column, and `dims` a row. The rest is zero."""
    vectors, scales = _places(cache, head, slots, SLOTS, DIM)
    held = tl.load(vectors + dims, wanted & (dims < DIM), 0.0)
    if cache.dtype.element_ty == tl.int8:
        held = held.to(tl.float32) * _widened(tl.load(scales, wanted, 0))
    elif EXPONENT_BITS > 0:
        # As the float16 with the same sign, exponent field and mantissa.
        halves = held.to(tl.int8, bitcast=True).to(tl.int16) << 3 + EXPONENT_BITS
        if EXPONENT_BITS == 4:
            held = (halves & -0x4001).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        else:
            held = halves.to(tl.int16).to(tl.float16, bitcast=True)
    return held


@triton.jit
def write(cache, heads, slot, dims, wanted, values, SLOTS, DIM, EXPONENT_BITS):
    """`heads` and `wanted` are a column, and `dims` a row. Beyond DIM, `values` is zero."""
    vectors, scales = _places(cache, heads, slot, SLOTS, DIM)
    inside = wanted & (dims < DIM)
    if cache.dtype.element_ty == tl.int8:
        # Compared as integers, so that a NaN wins and reaches the result through the scale.
        largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None]
        scale = to_bfloat16(largest.to(tl.float32, bitcast=True) / 127.0).to(tl.int16, bitcast=True)
        tl.store(scales, scale, wanted)
        codes = tl.minimum(tl.maximum(values / tl.maximum(_widened(scale), 1e-30), -127.0), 127.0)
        # Adding 1.5 * 2**23 rounds to an integer, and leaves that in the low bits.
        tl.store(vectors + dims, (codes + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), inside)
    elif EXPONENT_BITS > 0:
        tl.store(vectors + dims, _float8_bytes(values, EXPONENT_BITS), inside)
    else:
        store_rounded(vectors + dims, values, inside)


@triton.jit
def _float8_bytes(values, EXPONENT_BITS):
    BIAS: tl.constexpr = (1 << EXPONENT_BITS - 1) - 1
    DROPPED: tl.constexpr = 16 + EXPONENT_BITS
    size = tl.minimum(tl.abs(values), 448.0 if EXPONENT_BITS == 4 else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = bits - (127 - BIAS << 23) + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1) >> DROPPED
    # The last place of this summand is the subnormals' spacing.
    subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xFF
    magnitude = tl.where(values == values, tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal), 0x7F)
    return (magnitude | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
