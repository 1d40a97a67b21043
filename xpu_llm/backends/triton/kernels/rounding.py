"""Stores float32 values in a buffer of any float type."""

import triton
import triton.language as tl


@triton.jit
def to_bfloat16(values):
    """To the nearest, ties to even. That is spelled out, since the interpreter cuts instead."""
    bits = values.to(tl.uint32, bitcast=True)
    rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def store_rounded(target, values, mask):
    if target.dtype.element_ty == tl.bfloat16:
        tl.store(target, to_bfloat16(values), mask)
    else:
        tl.store(target, values.to(target.dtype.element_ty), mask)
