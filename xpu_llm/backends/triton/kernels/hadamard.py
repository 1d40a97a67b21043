"""The orthonormal Walsh-Hadamard transform."""

import triton
import triton.language as tl


@triton.jit
def _butterflies(values, DISTANCE):
    pairs = tl.reshape(values, (values.numel // (2 * DISTANCE), 2, DISTANCE))
    # The sum of a pair's bits less one's own is the other, exactly. A sum needs no shared memory.
    bits = pairs.to(tl.int32, bitcast=True)
    other = (tl.sum(bits, 1)[:, None, :] - bits).to(tl.float32, bitcast=True)
    is_low = tl.arange(0, 2)[None, :, None] == 0
    return tl.reshape(other + tl.where(is_low, pairs, -pairs), values.shape)


@triton.jit
def hadamard(values, STAGES):
    """Of float32 values, in stretches of 2**STAGES."""
    for stage in tl.static_range(STAGES):
        values = _butterflies(values, 1 << stage)
    return values * 2.0 ** (-STAGES / 2)
