"""Stores float32 values in a buffer of any float type."""

import triton
import triton.language as tl


@triton.jit
def to_bfloat16(values):
    """To the nearest, ties to even. That is spelled out, since the interpreter cuts instead."""
    bits = values.to(tl.uint32, bitcast=True)
    upper = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return upper.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def rounded(values, TYPE):
    return to_bfloat16(values) if tl.bfloat16 == TYPE else values.to(TYPE)


@triton.jit
def store_rounded(target, values, mask):
    tl.store(target, rounded(values, target.dtype.element_ty), mask)
