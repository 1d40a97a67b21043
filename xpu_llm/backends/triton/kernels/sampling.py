"""Sampling and scores, without sorting.

Many programs share each pass over a row: `survey` finds its best tokens, and `weigh` sums what is kept. One
program settles the `cut` among those best tokens, and one draws the `sample` within a single tile.

`marks` holds for each row and token what changes its logit. From the lowest bit up: whether it is in the
history, whether it is masked, its place among the biases counted from 1, and how often it is in the reply.
Only rows with a penalty, a bias or a mask write or read theirs. `survey` leaves the changed logits in
their place, which later kernels get as `adjusted`.
"""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.overlap import count_after_wait

NO_TOKEN = tl.constexpr(-1)
SEEN, MASKED = tl.constexpr(1), tl.constexpr(2)
BIAS_SHIFT, BIAS_FIELD = tl.constexpr(2), tl.constexpr(0x7FF)
REPLY_SHIFT, REPLY_FIELD = tl.constexpr(13), tl.constexpr(0x7FFFF)
ONCE_IN_REPLY = tl.constexpr(1 << REPLY_SHIFT.value)
LARGEST = tl.constexpr(3.4028234e38)
# What `survey` notes of its share of a row. The gaps are those of the finite logits, below its best.
BEST, TOKEN, WEIGHT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
FINITE, MEAN_GAP, SQUARES, BOUND = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5), tl.constexpr(6)
NOTES = tl.constexpr(7)


@triton.jit
def _has_marks(history_lengths, bias_counts, has_masks, row):
    return (tl.load(history_lengths + row) | tl.load(bias_counts + row) | tl.load(has_masks + row)) != 0


@triton.jit
def start_marks(
    count,
    history_lengths,
    bias_counts,
    has_masks,
    masks,
    marks,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    row, tokens = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < count_after_wait(count, OVERLAPS):
        wanted = (tokens < VOCABULARY) & _has_marks(history_lengths, bias_counts, has_masks, row)
        masks += row * ((VOCABULARY + 31) // 32)
        words = tl.load(masks + (tokens >> 5), wanted & (tl.load(has_masks + row) != 0), -1)
        tl.store(marks + row * VOCABULARY + tokens, (~words >> (tokens & 31) & 1) * MASKED, wanted)


@triton.jit
def mark_tokens(
    count, history, history_length, prompt_length, bias_tokens, bias_counts, marks,
    CAPACITY: tl.constexpr, BIASES: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < count_after_wait(count, OVERLAPS):
        length, reply_start = tl.load(history_length + row), tl.load(prompt_length + row)
        for first in range(0, length, TILE):
            at = first + tl.arange(0, TILE)
            target = marks + row * VOCABULARY + tl.load(history + row * CAPACITY + at, at < length, 0)
            tl.atomic_or(target, SEEN, at < length, sem="relaxed")
            tl.atomic_add(target, ONCE_IN_REPLY, (at < length) & (at >= reply_start), sem="relaxed")
        tl.static_assert(BIASES <= BIAS_FIELD)
        biased = tl.load(bias_counts + row)
        for first in range(0, biased, TILE):
            at = first + tl.arange(0, TILE)
            target = marks + row * VOCABULARY + tl.load(bias_tokens + row * BIASES + at, at < biased, 0)
            tl.atomic_or(target, (at + 1) << BIAS_SHIFT, at < biased, sem="relaxed")


@triton.jit
def _adjusted(values, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY):
    if marked:
        mark = tl.load(marks + tokens, tokens < VOCABULARY, 0)
        place, in_reply = mark >> BIAS_SHIFT & BIAS_FIELD, mark >> REPLY_SHIFT & REPLY_FIELD
        values += tl.load(biases + place - 1, place > 0, 0.0)
        repeated = tl.where(values > 0, values / repetition, values * repetition)
        values = tl.where(mark & SEEN != 0, tl.minimum(tl.maximum(repeated, -LARGEST), LARGEST), values)
        values -= tl.where(in_reply > 0, presence + frequency * in_reply, 0.0)
        values = tl.where(mark & MASKED != 0, float("-inf"), values)
    return values


@triton.jit
def _rank(values):
    """Unsigned integers in the order of the floats. The two zeros have one rank."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return (bits ^ (bits >> 31 | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _draws(temperatures, given_tokens, row):
    return (tl.load(temperatures + row).to(tl.int32, bitcast=True) > 0) & (tl.load(given_tokens + row) < 0)


@triton.jit
def _weights(values, best, temperatures, row):
    """A device may take a smaller temperature for 0."""
    weights = tl.exp((values - best) / tl.maximum(tl.load(temperatures + row), 1e-30))
    return tl.where(values > float("-inf"), weights, 0.0)


@triton.jit
def _noted(notes, row, NOTE, absent, SHARES, TILE_SHARES):
    shares = tl.arange(0, TILE_SHARES)
    return tl.load(notes + (row * NOTES + NOTE) * SHARES + shares, shares < SHARES, absent)


@triton.jit
def survey(
    count, logits, marks, temperatures, given_tokens, top_n_sigmas, top_ks, top_ps,
    repetition_penalties, presence_penalties, frequency_penalties, history_lengths,
    bias_counts, biases, has_masks, leaders, notes,
    BIASES: tl.constexpr, VOCABULARY: tl.constexpr, SHARES: tl.constexpr,
    LANES: tl.constexpr, DEPTH: tl.constexpr, LEADERS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`leaders` gets each lane's best logits. None of the others is above the share's BOUND.

    A lane's tokens lie far apart, since tokenizers put the likely ones side by side.
    """
    row, share = tl.program_id(0), tl.program_id(1)
    if row < count_after_wait(count, OVERLAPS):
        lanes, depths = share * LANES + tl.arange(0, LANES), tl.arange(0, DEPTH)[:, None]
        tokens = depths * (SHARES * LANES) + lanes[None, :]
        marks += row * VOCABULARY
        notes += row * NOTES * SHARES + share
        own = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, float("-inf"))
        values = _adjusted(
            own, marks, biases + row * BIASES, _has_marks(history_lengths, bias_counts, has_masks, row),
            tl.load(repetition_penalties + row), tl.load(presence_penalties + row),
            tl.load(frequency_penalties + row), tokens, VOCABULARY,
        )  # fmt: skip
        best = tl.max(values)
        is_sound = (tl.abs(own) < float("inf")) | (tokens >= VOCABULARY)
        token = tl.min(tl.where(is_sound, tl.where(values == best, tokens, VOCABULARY), NO_TOKEN))
        tl.store(notes + BEST * SHARES, best)
        tl.store(notes + TOKEN * SHARES, token.to(tl.float32))
        if _draws(temperatures, given_tokens, row):
            tl.debug_barrier()  # in place: where threads share an element, all must have read it
            tl.store(marks + tokens, values.to(tl.int32, bitcast=True), tokens < VOCABULARY)
            if tl.load(top_n_sigmas + row) > 0:
                gaps = best - values
                is_finite = gaps < float("inf")
                finite = tl.sum(is_finite.to(tl.float32))
                mean = tl.sum(tl.where(is_finite, gaps, 0.0)) / tl.maximum(finite, 1.0)
                tl.store(notes + FINITE * SHARES, finite)
                tl.store(notes + MEAN_GAP * SHARES, mean)
                tl.store(
                    notes + SQUARES * SHARES, tl.sum(tl.where(is_finite, (gaps - mean) * (gaps - mean), 0.0))
                )
            if (tl.load(top_ks + row) > 0) | (tl.load(top_ps + row) < 1):
                tl.store(notes + WEIGHT * SHARES, tl.sum(_weights(values, best, temperatures, row)))
                for place in range(LEADERS):
                    leading = tl.max(values, 0)
                    tl.store(leaders + (row * LEADERS + place) * (SHARES * LANES) + lanes, leading)
                    taken = tl.min(tl.where(values == leading[None, :], depths, DEPTH), 0)
                    values = tl.where(depths == taken[None, :], float("-inf"), values)
                tl.store(notes + BOUND * SHARES, tl.max(values))


@triton.jit
def _kept(source, length, floors, best, temperatures, row, BY_WEIGHT, TILE):
    """For each of the floors, the number or the weight of the values from that rank up."""
    sums = tl.zeros((floors.shape[0], TILE), tl.float32)
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)[None, :]
        values = tl.load(source + at, at < length, float("-inf"))
        amounts = _weights(values, best, temperatures, row) if BY_WEIGHT else (at < length).to(tl.float32)
        sums += tl.where(_rank(values) >= floors[:, None], amounts, 0.0)
    return tl.sum(sums, 1)


@triton.jit
def _kept_from(source, length, floor, best, temperatures, row, BY_WEIGHT, TILE):
    floors = tl.zeros((1,), tl.uint32) + floor
    return tl.sum(_kept(source, length, floors, best, temperatures, row, BY_WEIGHT, TILE))


@triton.jit
def _raised(
    floor, wanted, listed, leaders, LEADING, adjusted, VOCABULARY, best, temperatures, row,
    BY_WEIGHT, TILE, SEARCH_BITS,
):  # fmt: skip
    """The highest rank from `floor` up that keeps the `wanted` number or weight.

    Each pass settles SEARCH_BITS of it. From the rank `listed` up, every token is among the leaders, so the
    whole row is read only if those are too few.
    """
    enough = _kept_from(leaders, LEADING, listed, best, temperatures, row, BY_WEIGHT, TILE) >= wanted
    source, length = adjusted, row * 0 + VOCABULARY
    if enough | (floor >= listed):
        source, length, floor = leaders, row * 0 + LEADING, tl.maximum(floor, listed)
    digits = tl.arange(0, 1 << SEARCH_BITS).to(tl.uint32)
    found = floor * 0
    for search in range(32 // SEARCH_BITS):
        trials = found | digits << tl.cast(32 - SEARCH_BITS * (search + 1), tl.uint32)
        kept = _kept(source, length, trials, best, temperatures, row, BY_WEIGHT, TILE)
        found = tl.max(tl.where((kept >= wanted) & (kept > 0), trials, found))
    return tl.maximum(found, floor)


@triton.jit
def cut(
    count, adjusted, temperatures, given_tokens, top_n_sigmas, top_ks, top_ps, leaders, notes, floors,
    VOCABULARY: tl.constexpr, SHARES: tl.constexpr, TILE_SHARES: tl.constexpr, LEADING: tl.constexpr,
    TILE: tl.constexpr, SEARCH_BITS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`floors` gets the lowest rank that top_n_sigma, top-k and top-p leave."""
    row = tl.program_id(0)
    if row < count_after_wait(count, OVERLAPS):  # noqa: SIM102 (Triton evaluates both sides of `and`)
        if _draws(temperatures, given_tokens, row):
            adjusted += row * VOCABULARY
            leaders += row * LEADING
            bests = _noted(notes, row, BEST, float("-inf"), SHARES, TILE_SHARES)
            best, floor = tl.max(bests), (row * 0).to(tl.uint32)
            deviations, top_k, top_p = (
                tl.load(top_n_sigmas + row),
                tl.load(top_ks + row),
                tl.load(top_ps + row),
            )
            if deviations > 0:
                gaps = best - bests + _noted(notes, row, MEAN_GAP, 0.0, SHARES, TILE_SHARES)
                is_finite = gaps < float("inf")
                finite = tl.where(is_finite, _noted(notes, row, FINITE, 0.0, SHARES, TILE_SHARES), 0.0)
                mean = tl.sum(tl.where(is_finite, finite * gaps, 0.0)) / tl.sum(finite)
                squares = _noted(notes, row, SQUARES, 0.0, SHARES, TILE_SHARES)
                squares = tl.sum(tl.where(is_finite, squares + finite * (gaps - mean) * (gaps - mean), 0.0))
                if squares < float("inf"):
                    floor = _rank(best - deviations * tl.sqrt(squares / tl.sum(finite)))
            if (top_k > 0) | (top_p < 1):
                bound = tl.max(_noted(notes, row, BOUND, float("-inf"), SHARES, TILE_SHARES))
                listed = tl.where(bound > float("-inf"), _rank(bound) + 1, floor * 0)
                if (top_k > 0) & (top_k < VOCABULARY):
                    floor = _raised(
                        floor, top_k.to(tl.float32), listed, leaders, LEADING, adjusted, VOCABULARY,
                        best, temperatures, row, False, TILE, SEARCH_BITS,
                    )  # fmt: skip
                if top_p < 1:
                    if floor >= listed:
                        total = _kept_from(leaders, LEADING, floor, best, temperatures, row, True, TILE)
                    elif floor > 0:
                        total = _kept_from(adjusted, VOCABULARY, floor, best, temperatures, row, True, TILE)
                    else:
                        weights = _noted(notes, row, WEIGHT, 0.0, SHARES, TILE_SHARES)
                        total = tl.sum(weights * _weights(bests, best, temperatures, row))
                    floor = _raised(
                        floor, top_p * total, listed, leaders, LEADING, adjusted, VOCABULARY,
                        best, temperatures, row, True, TILE, SEARCH_BITS,
                    )  # fmt: skip
            tl.store(floors + row, floor.to(tl.int32, bitcast=True))


@triton.jit
def _kept_weights(adjusted, tokens, best, floors, temperatures, min_ps, row, VOCABULARY):
    values = tl.load(adjusted + row * VOCABULARY + tokens, tokens < VOCABULARY, float("-inf"))
    weights, floor = (
        _weights(values, best, temperatures, row),
        tl.load(floors + row).to(tl.uint32, bitcast=True),
    )
    return tl.where((_rank(values) >= floor) & (weights >= tl.load(min_ps + row)), weights, 0.0)


@triton.jit
def weigh(
    count, adjusted, temperatures, given_tokens, min_ps, notes, floors, sums,
    VOCABULARY: tl.constexpr, SHARES: tl.constexpr, TILE_SHARES: tl.constexpr, TILE: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0), tl.program_id(1)
    if row < count_after_wait(count, OVERLAPS):  # noqa: SIM102
        if _draws(temperatures, given_tokens, row):
            best = tl.max(_noted(notes, row, BEST, float("-inf"), SHARES, TILE_SHARES))
            tokens = tile * TILE + tl.arange(0, TILE)
            weights = _kept_weights(adjusted, tokens, best, floors, temperatures, min_ps, row, VOCABULARY)
            tl.store(sums + row * ((VOCABULARY + TILE - 1) // TILE) + tile, tl.sum(weights))


@triton.jit
def _last_reached(weights, places, draw):
    """The last place whose weight starts by the draw, and the weight before it."""
    before = tl.cumsum(weights, 0) - weights
    place = tl.max(tl.where((weights > 0) & (before <= draw), places, -1))
    return place, tl.sum(tl.where(places == place, before, 0.0))


@triton.jit
def sample(
    count, adjusted, temperatures, given_tokens, min_ps, notes, floors, sums, uniforms, out,
    VOCABULARY: tl.constexpr, SHARES: tl.constexpr, TILE_SHARES: tl.constexpr, TILE: tl.constexpr,
    TILE_SUMS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (VOCABULARY + TILE - 1) // TILE
    row = tl.program_id(0)
    if row < count_after_wait(count, OVERLAPS):
        bests = _noted(notes, row, BEST, float("-inf"), SHARES, TILE_SHARES)
        firsts = _noted(notes, row, TOKEN, VOCABULARY, SHARES, TILE_SHARES).to(tl.int32)
        best, given = tl.max(bests), tl.load(given_tokens + row)
        token = tl.min(tl.where((bests == best) | (firsts == NO_TOKEN), firsts, VOCABULARY))
        if token != NO_TOKEN:
            token = tl.where(given >= 0, given, token)
            if _draws(temperatures, given_tokens, row):
                tiles = tl.arange(0, TILE_SUMS)
                totals = tl.load(sums + row * TILES + tiles, tiles < TILES, 0.0)
                draw = tl.load(uniforms + row) * tl.sum(totals)
                tile, before = _last_reached(totals, tiles, draw)
                tokens = tl.maximum(tile, 0) * TILE + tl.arange(0, TILE)
                weights = _kept_weights(adjusted, tokens, best, floors, temperatures, min_ps, row, VOCABULARY)
                drawn, _ = _last_reached(weights, tokens, draw - before)
                token = tl.where(drawn < 0, token, drawn)
        tl.store(out + row, token)


@triton.jit
def _next_best(logits, above, after, VOCABULARY, TILE):
    """The best token that comes after the one with the value `above` and the id `after`."""
    lane_best, lane_token = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        tokens = first + tl.arange(0, TILE)
        values = tl.load(logits + tokens, tokens < VOCABULARY, float("-inf"))
        better = (values > lane_best) & ((values < above) | ((values == above) & (tokens > after)))
        lane_token, lane_best = tl.where(better, tokens, lane_token), tl.where(better, values, lane_best)
    best = tl.max(lane_best)
    return best, tl.min(tl.where(lane_best == best, lane_token, VOCABULARY))


@triton.jit
def log_probabilities(
    count, logits, tokens, top_logprobs, chosen, top_tokens, top_values,
    VOCABULARY: tl.constexpr, MAX_LOGPROBS: tl.constexpr, TILE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < count_after_wait(count, OVERLAPS):
        token, wanted = tl.load(tokens + row), tl.load(top_logprobs + row)
        if (token != NO_TOKEN) & (wanted >= 0):
            logits += row * VOCABULARY
            best, best_token = _next_best(logits, float("inf"), 0, VOCABULARY, TILE)
            weights = tl.zeros((TILE,), tl.float32)
            for first in range(0, VOCABULARY, TILE):
                at = first + tl.arange(0, TILE)
                weights += tl.exp(tl.load(logits + at, at < VOCABULARY, float("-inf")) - best)
            log_total = tl.log(tl.sum(weights))
            tl.store(chosen + row, tl.load(logits + token) - best - log_total)
            value = best
            for place in range(wanted):
                if place > 0:
                    value, best_token = _next_best(logits, value, best_token, VOCABULARY, TILE)
                tl.store(top_tokens + row * MAX_LOGPROBS + place, best_token)
                tl.store(top_values + row * MAX_LOGPROBS + place, value - best - log_total)
