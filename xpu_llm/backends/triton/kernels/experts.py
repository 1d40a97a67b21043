"""A mixture of experts. A pair is a token and one of its experts: token * ACTIVE + the expert's rank.

With an ACTIVATION a product reads the token's row and gives the activated one, from the expert's first
WIDTH rows and its next. Without, it reads the pair's row. A choice counts among the held experts, and
is HELD for one that another rank has.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.activations import activate, sigmoid
from xpu_llm.backends.triton.kernels.overlap import count_after_wait, let_next_start, wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded
from xpu_llm.backends.triton.kernels.weights import multiply_many, multiply_one


@triton.jit
def _ranks(keys, indices, COUNT, KEPT):
    """Those of the best KEPT; the others have KEPT or more. No key may be NaN."""
    ranks = tl.where(indices < COUNT, KEPT, KEPT + 1)  # the first: not chosen yet
    for rank in range(KEPT):
        best = tl.max(tl.where(ranks == KEPT, keys, float("-inf")))
        index = tl.min(tl.where((ranks == KEPT) & (keys == best), indices, keys.shape[0]))
        ranks = tl.where(indices == index, rank, ranks)
    return ranks


@triton.jit
def route(
    count, x, offsets, scales, out,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, USES_SOFTMAX: tl.constexpr, LOGIT_SCALE: tl.constexpr,
    GROUPS: tl.constexpr, KEPT_GROUPS: tl.constexpr, RENORMALIZES: tl.constexpr, EPSILON: tl.constexpr,
    FACTOR: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    token, experts = tl.program_id(0), tl.arange(0, TILE)
    if token < count_after_wait(count, OVERLAPS):
        inside = experts < EXPERTS
        keys = tl.load(x + token * EXPERTS + experts, inside, float("-inf"))
        if USES_SOFTMAX:
            shares = tl.exp((keys - tl.max(keys)) * LOGIT_SCALE)
            shares /= tl.sum(shares)
        else:
            shares = sigmoid(keys * LOGIT_SCALE)
        if offsets is not None:
            keys = shares + tl.load(offsets + experts, inside, 0.0)
        keys = tl.where(keys == keys, keys, float("inf"))  # so that a NaN spoils its token
        if KEPT_GROUPS < GROUPS:
            groups, sums = experts // (EXPERTS // GROUPS), tl.zeros((TILE,), tl.float32)
            for group in range(GROUPS):
                own = tl.where(groups == group, keys, float("-inf"))
                best_two = tl.sum(tl.where(_ranks(own, experts, EXPERTS, 2) < 2, own, 0.0))
                sums = tl.where(experts == group, best_two, sums)
            ranks = _ranks(sums, experts, GROUPS, KEPT_GROUPS)
            for group in range(GROUPS):
                is_dropped = tl.sum(tl.where(experts == group, ranks, 0)) >= KEPT_GROUPS
                keys = tl.where((groups == group) & is_dropped, float("-inf"), keys)
        is_chosen = _ranks(keys, experts, EXPERTS, ACTIVE) < ACTIVE
        if RENORMALIZES:
            shares /= tl.sum(tl.where(is_chosen, shares, 0.0)) + EPSILON
        if scales is not None:
            shares *= tl.load(scales + experts, inside, 0.0)
        tl.store(out + token * EXPERTS + experts, tl.where(is_chosen, shares * FACTOR, float("-inf")), inside)


@triton.jit
def choose(
    count, scores, choices, weights,
    EXPERTS: tl.constexpr, ACTIVE: tl.constexpr, STRIDE: tl.constexpr, RENORMALIZES: tl.constexpr,
    HAS_WEIGHTS: tl.constexpr, FIRST_HELD: tl.constexpr, HELD: tl.constexpr, TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A NaN among the scores gives valid experts and NaN weights, so that its request alone fails."""
    token, experts = tl.program_id(0), tl.arange(0, TILE)
    if token < count_after_wait(count, OVERLAPS):
        values = tl.load(scores + token * STRIDE + experts, experts < EXPERTS, float("-inf"))
        ordered = tl.where(values == values, values, float("-inf"))
        ranks, shares = _ranks(ordered, experts, EXPERTS, ACTIVE), values
        if not HAS_WEIGHTS:
            shares = tl.exp(values - tl.max(ordered))
            shares /= tl.sum(shares * (ranks < ACTIVE).to(tl.float32)) if RENORMALIZES else tl.sum(shares)
        own = experts - FIRST_HELD
        tl.store(
            choices + token * ACTIVE + ranks, tl.where((own >= 0) & (own < HELD), own, HELD), ranks < ACTIVE
        )
        tl.store(weights + token * ACTIVE + ranks, shares, ranks < ACTIVE)


@triton.jit
def sort_pairs(
    count, choices, order, starts, ACTIVE: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr
):
    """Each program lists one expert's pairs in `order`, after those of the experts before it."""
    expert, pair_count = tl.program_id(0), count_after_wait(count, OVERLAPS) * ACTIVE
    end = expert * 0
    for first in range(0, pair_count, TILE):
        pairs = first + tl.arange(0, TILE)
        end += tl.sum((tl.load(choices + pairs, pairs < pair_count, expert) < expert).to(tl.int32))
    if expert == 0:
        tl.store(starts, 0)
    for first in range(0, pair_count, TILE):
        pairs = first + tl.arange(0, TILE)
        is_own = tl.load(choices + pairs, pairs < pair_count, -1) == expert
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(starts + expert + 1, end)


@triton.jit
def _finished(total, weights, pairs, bias, rows, inside):
    """A product whose input may have had a weight, with any bias."""
    if weights is not None:
        total *= tl.load(weights + pairs)
    if bias is not None:
        total += tl.load(bias + rows, inside, 0.0)
    return total


@triton.jit
def _gated(gate, up, ACTIVATION, ALPHA, LIMIT):
    if LIMIT is None:
        result = activate(gate, ACTIVATION) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        result = (
            gate
            * sigmoid(gate * ALPHA)
            * (tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0)
        )
    return result


@triton.jit
def experts_few(
    count, x, values, high_bits, scales, minimums, choices, weights, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    EXPONENT_BITS: tl.constexpr, LEVELS: tl.constexpr, SUPER_BLOCK: tl.constexpr,
    HELD: tl.constexpr, ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One pair per program, which needs no sorting."""
    pair, own_rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    choice = tl.load(choices + pair, pair < count_after_wait(count, OVERLAPS) * ACTIVE, HELD)
    if choice < HELD:
        rows = choice * (ROWS // HELD) + own_rows
        x += (pair if ACTIVATION is None else pair // ACTIVE) * COLUMNS
        total = multiply_one(
            x, values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
        )  # fmt: skip
        total = _finished(total, weights, pair, bias, rows, own_rows < WIDTH)
        if ACTIVATION is not None:
            up = total
            if GATED:
                up = multiply_one(
                    x, values, high_bits, scales, minimums, rows + WIDTH,
                    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
                )  # fmt: skip
                up = _finished(up, weights, pair, bias, rows + WIDTH, own_rows < WIDTH)
            total = _gated(total, up, ACTIVATION, ALPHA, LIMIT)
        store_rounded(out + pair * WIDTH + own_rows, total, own_rows < WIDTH)


@triton.jit
def experts_many(
    x, values, high_bits, scales, minimums, order, starts, weights, bias, out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    EXPONENT_BITS: tl.constexpr, LEVELS: tl.constexpr, SUPER_BLOCK: tl.constexpr,
    HELD: tl.constexpr, ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, MATRIX_UNIT: tl.constexpr,
    IN_HALVES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Expert e has the tiles from e + (the pairs before it) // TILE_TOKENS on, so none straddles two."""
    let_next_start(OVERLAPS)
    wait(OVERLAPS)
    tile = tl.program_id(0)
    expert, above = tile * 0, tile * 0 + HELD
    while above - expert > 1:
        middle = (expert + above) // 2
        reached = middle + tl.load(starts + middle) // TILE_TOKENS <= tile
        expert, above = tl.where(reached, middle, expert), tl.where(reached, above, middle)
    start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    first = start + (tile - expert - start // TILE_TOKENS) * TILE_TOKENS
    if first < end:
        places = first + tl.arange(0, TILE_TOKENS)[:, None]
        pairs = tl.load(order + places, places < end, 0).to(tl.int64)
        own_rows = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        rows = expert * (ROWS // HELD) + own_rows
        x_rows = pairs if ACTIVATION is None else pairs // ACTIVE
        total = multiply_many(
            x, x_rows, places < end, values, high_bits, scales, minimums, rows,
            ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK, TILE_COLUMNS,
            MATRIX_UNIT, IN_HALVES,
        )  # fmt: skip
        total = _finished(total, weights, pairs, bias, rows[None, :], own_rows[None, :] < WIDTH)
        if ACTIVATION is not None:
            up = total
            if GATED:
                up = multiply_many(
                    x, x_rows, places < end, values, high_bits, scales, minimums, rows + WIDTH,
                    ROWS, COLUMNS, BITS, GROUP_SIZE, EXPONENT_BITS, LEVELS, SUPER_BLOCK,
                    TILE_COLUMNS, MATRIX_UNIT, IN_HALVES,
                )  # fmt: skip
                up = _finished(up, weights, pairs, bias, rows[None, :] + WIDTH, own_rows[None, :] < WIDTH)
            total = _gated(total, up, ACTIVATION, ALPHA, LIMIT)
        inside = (places < end) & (own_rows[None, :] < WIDTH)
        store_rounded(out + pairs * WIDTH + own_rows[None, :], total, inside)


@triton.jit
def add_experts(
    count, results, choices, weights, out,
    HELD: tl.constexpr, ACTIVE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if token < count_after_wait(count, OVERLAPS):
        total = tl.zeros((TILE,), tl.float32)
        for rank in tl.static_range(ACTIVE):
            inside = (columns < WIDTH) & (tl.load(choices + token * ACTIVE + rank) < HELD)
            result = tl.load(results + (token * ACTIVE + rank) * WIDTH + columns, inside, 0.0)
            total += result.to(tl.float32) * (
                1.0 if weights is None else tl.load(weights + token * ACTIVE + rank)
            )
        total += tl.load(out + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        tl.debug_barrier()  # in place: where threads share an element, all must have read it
        store_rounded(out + token * WIDTH + columns, total, columns < WIDTH)
