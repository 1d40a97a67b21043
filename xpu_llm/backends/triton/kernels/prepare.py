"""Turns activations into what a product reads, alone or with the op that makes them.

A row of `prepared` has PADDED entries. With `factors` it is scaled by those, and rotated in groups of
2**STAGES. With `steps` it is rounded to 16-bit integers, in the order of integers.py. A row of `steps` has
each lane's step, which is a power of two, and then the sum of each lane's integers as an int32.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.activations import activate
from xpu_llm.backends.triton.kernels.hadamard import hadamard
from xpu_llm.backends.triton.kernels.overlap import count_after_wait
from xpu_llm.backends.triton.kernels.rounding import rounded, store_rounded
from xpu_llm.backends.triton.kernels.rowwise import inverse_rms


@triton.jit
def _own_factors(factors, columns, WIDTH):
    return 1.0 if factors is None else tl.load(factors + columns, columns < WIDTH, 0.0)


@triton.jit
def _store_integers(values, row, prepared, steps, PADDED, PER_WORD):
    LANE: tl.constexpr = 4 * PER_WORD
    LANES: tl.constexpr = values.numel // LANE
    values, lanes = tl.reshape(values, (LANES, LANE)), tl.program_id(1) * LANES + tl.arange(0, LANES)
    # An exponent of all ones gives a step that is not finite, and so such a result.
    exponents = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000, 1), 15 << 23)
    inverses = ((254 << 23) - exponents + (14 << 23)).to(tl.float32, bitcast=True)
    # Adding 1.5 * 2**23 rounds to an integer, and leaves that in the low bits.
    codes = (
        (tl.minimum(values * inverses[:, None], 32767.0) + 12582912.0).to(tl.int32, bitcast=True) << 16 >> 16
    )
    own = steps + row * (2 * PADDED // LANE) + lanes
    tl.store(own, exponents.to(tl.float32, bitcast=True) * 2.0**-14, lanes < PADDED // LANE)
    tl.store(own + PADDED // LANE, tl.sum(codes, 1).to(tl.float32, bitcast=True), lanes < PADDED // LANE)
    columns = lanes[:, None] * LANE + tl.arange(0, LANE)[None, :]
    place = columns % 4 if PER_WORD == 4 else columns % 2 * 4 + columns % 8 // 2
    at = place // 2 * (2 * PADDED // PER_WORD) + columns // PER_WORD * 2 + place % 2
    tl.store(prepared + row * PADDED + at, codes.to(tl.int16), columns < PADDED)


@triton.jit
def _store_prepared(values, row, columns, prepared, steps, PADDED, STAGES, PER_WORD):
    if STAGES > 0:
        values = hadamard(values, STAGES)
    if steps is None:
        store_rounded(prepared + row * PADDED + columns, values, columns < PADDED)
    else:
        _store_integers(values, row, prepared, steps, PADDED, PER_WORD)


@triton.jit
def prepare(
    count, x, factors, steps, prepared,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STAGES: tl.constexpr, PER_WORD: tl.constexpr,
    TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    own_factors = _own_factors(factors, columns, WIDTH)
    if row < count_after_wait(count, OVERLAPS):
        values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        _store_prepared(values * own_factors, row, columns, prepared, steps, PADDED, STAGES, PER_WORD)


@triton.jit
def prepare_pairs(
    count, x, choices, factors, steps, prepared,
    HELD: tl.constexpr, ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STAGES: tl.constexpr, PER_WORD: tl.constexpr,
    TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A row is a pair of experts.py, and `factors` has a row for each held expert."""
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    choice = tl.load(choices + pair, pair < count_after_wait(count, OVERLAPS) * ACTIVE, HELD)
    if choice < HELD:
        values = tl.load(x + pair * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        values *= _own_factors(factors + choice * WIDTH, columns, WIDTH)
        _store_prepared(values, pair, columns, prepared, steps, PADDED, STAGES, PER_WORD)


@triton.jit
def norm_and_prepare(
    count, x, weight, out, factors, steps, prepared,
    EPSILON: tl.constexpr, X_STRIDE: tl.constexpr, NORM_TILE: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STAGES: tl.constexpr, PER_WORD: tl.constexpr,
    TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Each program sums the whole row, so `out` must not be `x`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    weights, own_factors = (
        tl.load(weight + columns, columns < WIDTH, 0.0),
        _own_factors(factors, columns, WIDTH),
    )
    if row < count_after_wait(count, OVERLAPS):
        x += row * X_STRIDE
        values = tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)
        normed = rounded(values * inverse_rms(x, EPSILON, WIDTH, NORM_TILE) * weights, out.dtype.element_ty)
        tl.store(out + row * WIDTH + columns, normed, columns < WIDTH)
        values = normed.to(tl.float32) * own_factors
        _store_prepared(values, row, columns, prepared, steps, PADDED, STAGES, PER_WORD)


@triton.jit
def activate_and_prepare(
    count, gate, up, out, factors, steps, prepared,
    GATE_STRIDE: tl.constexpr, GATE_STEP: tl.constexpr, UP_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, STAGES: tl.constexpr, PER_WORD: tl.constexpr,
    TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    own_factors = _own_factors(factors, columns, WIDTH)
    if row < count_after_wait(count, OVERLAPS):
        gates = tl.load(gate + row * GATE_STRIDE + columns * GATE_STEP, columns < WIDTH, 0.0).to(tl.float32)
        values = tl.load(up + row * UP_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        activated = rounded(activate(gates, ACTIVATION) * values, out.dtype.element_ty)
        tl.debug_barrier()  # in place: where threads share an element, all must have read it
        tl.store(out + row * WIDTH + columns, activated, columns < WIDTH)
        values = activated.to(tl.float32) * own_factors
        _store_prepared(values, row, columns, prepared, steps, PADDED, STAGES, PER_WORD)
