"""Sampling and scores, one row of logits per program, without sorting.

`marks` holds for each row and token what changes its logit. From the lowest bit up: whether it is in the
history, whether it is masked, its place among the biases counted from 1, and how often it is in the reply.
Only rows with a penalty, a bias or a mask write or read theirs.
"""

import triton
import triton.language as tl

NO_TOKEN = tl.constexpr(-1)
SEEN, MASKED = tl.constexpr(1), tl.constexpr(2)
BIAS_SHIFT, BIAS_FIELD = tl.constexpr(2), tl.constexpr(0x7FF)
REPLY_SHIFT, REPLY_FIELD = tl.constexpr(13), tl.constexpr(0x7FFFF)
ONCE_IN_REPLY = tl.constexpr(1 << REPLY_SHIFT.value)
LARGEST = tl.constexpr(3.4028234e38)


@triton.jit
def _has_marks(history_lengths, bias_counts, has_masks, row):
    return (tl.load(history_lengths + row) | tl.load(bias_counts + row) | tl.load(has_masks + row)) != 0


@triton.jit
def start_marks(
    count, history_lengths, bias_counts, has_masks, masks, marks, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    row, tokens = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    if row < tl.load(count):
        wanted = (tokens < VOCABULARY) & _has_marks(history_lengths, bias_counts, has_masks, row)
        masks += row * ((VOCABULARY + 31) // 32)
        words = tl.load(masks + (tokens >> 5), wanted & (tl.load(has_masks + row) != 0), -1)
        tl.store(marks + row * VOCABULARY + tokens, (~words >> (tokens & 31) & 1) * MASKED, wanted)


@triton.jit
def mark_tokens(
    count, history, history_length, prompt_length, bias_tokens, bias_counts, marks,
    CAPACITY: tl.constexpr, BIASES: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(count):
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
def _adjusted(logits, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY):
    """Computed anew in each pass, so that no thread reads what another has written."""
    values = tl.load(logits + tokens, tokens < VOCABULARY, float("-inf"))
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
def _cut(
    logits, marks, biases, marked, repetition, presence, frequency, best, temperature, floor, wanted,
    BY_WEIGHT: tl.constexpr, VOCABULARY, TILE, SEARCH_BITS,
):  # fmt: skip
    """The highest rank that keeps `wanted` tokens, or that share of the weight from `floor` up.

    Each pass over the row settles SEARCH_BITS of it.
    """
    digits = tl.arange(0, 1 << SEARCH_BITS).to(tl.uint32)
    found = floor * 0
    for search in range(32 // SEARCH_BITS):
        trials = found | digits << tl.cast(32 - SEARCH_BITS * (search + 1), tl.uint32)
        sums = tl.zeros((1 << SEARCH_BITS, TILE), tl.float32)
        for first in range(0, VOCABULARY, TILE):
            tokens = first + tl.arange(0, TILE)[None, :]
            values = _adjusted(
                logits, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY
            )
            weights = (
                tl.exp((values - best) / temperature) if BY_WEIGHT else (tokens < VOCABULARY).to(tl.float32)
            )
            sums += tl.where(_rank(values) >= tl.maximum(trials, floor)[:, None], weights, 0.0)
        kept = tl.sum(sums, 1)
        if BY_WEIGHT:  # the first trial of the first pass keeps everything
            wanted = tl.where(search == 0, wanted * tl.max(kept), wanted)
        found = tl.max(tl.where((kept >= wanted) & (kept > 0), trials, found))
    return tl.maximum(found, floor)


@triton.jit
def sample(
    count, logits, marks, temperatures, top_n_sigmas, top_ks, top_ps, min_ps, uniforms,
    repetition_penalties, presence_penalties, frequency_penalties, history_lengths, given_tokens,
    bias_counts, biases, has_masks, out,
    BIASES: tl.constexpr, VOCABULARY: tl.constexpr, TILE: tl.constexpr, SEARCH_BITS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(count):
        logits += row * VOCABULARY
        marks += row * VOCABULARY
        biases += row * BIASES
        marked = _has_marks(history_lengths, bias_counts, has_masks, row)
        repetition = tl.load(repetition_penalties + row)
        presence, frequency = tl.load(presence_penalties + row), tl.load(frequency_penalties + row)

        lane_best, lane_token = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
        broken = tl.zeros((TILE,), tl.int32)
        for first in range(0, VOCABULARY, TILE):
            tokens = first + tl.arange(0, TILE)
            values = _adjusted(
                logits, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY
            )
            own = values
            if marked:
                own = tl.load(logits + tokens, tokens < VOCABULARY, 0.0)
            broken |= tl.where(tl.abs(own) < float("inf"), 0, (tokens < VOCABULARY).to(tl.int32))
            lane_token = tl.where(values > lane_best, tokens, lane_token)
            lane_best = tl.where(values > lane_best, values, lane_best)
        best = tl.max(lane_best)
        token = tl.min(tl.where(lane_best == best, lane_token, VOCABULARY))

        given, temperature = tl.load(given_tokens + row), tl.load(temperatures + row)
        if tl.max(broken) > 0:
            token = token * 0 + NO_TOKEN
        elif given >= 0:
            token = given
        elif temperature.to(tl.int32, bitcast=True) > 0:
            temperature = tl.maximum(temperature, 1e-30)  # a device may take a smaller one for 0
            top_k, top_p, floor = tl.load(top_ks + row), tl.load(top_ps + row), (row * 0).to(tl.uint32)
            deviations = tl.load(top_n_sigmas + row)
            if deviations > 0:
                mean = best * 0
                for power in tl.static_range(1, 3):  # the mean of the gaps, then their variance
                    sums, counts = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
                    for first in range(0, VOCABULARY, TILE):
                        tokens = first + tl.arange(0, TILE)
                        gaps = best - _adjusted(
                            logits, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY
                        )
                        terms = gaps if power == 1 else (gaps - mean) * (gaps - mean)
                        sums += tl.where(gaps < float("inf"), terms, 0.0)
                        counts += tl.where(gaps < float("inf"), 1.0, 0.0)
                    mean = tl.sum(sums) / tl.sum(counts)
                floor = _rank(best - deviations * tl.sqrt(mean))
            if (top_k > 0) & (top_k < VOCABULARY):
                floor = _cut(
                    logits, marks, biases, marked, repetition, presence, frequency, best, temperature, floor,
                    top_k.to(tl.float32), False, VOCABULARY, TILE, SEARCH_BITS,
                )  # fmt: skip
            if top_p < 1:
                floor = _cut(
                    logits, marks, biases, marked, repetition, presence, frequency, best, temperature, floor,
                    top_p, True, VOCABULARY, TILE, SEARCH_BITS,
                )  # fmt: skip
            # The first pass sums the kept weights; the second finds the last token that starts by the draw.
            min_p, draw = tl.load(min_ps + row), tl.load(uniforms + row)
            for finding in tl.static_range(2):
                before = draw * 0
                for first in range(0, VOCABULARY, TILE):
                    tokens = first + tl.arange(0, TILE)
                    values = _adjusted(
                        logits, marks, biases, marked, repetition, presence, frequency, tokens, VOCABULARY
                    )
                    weights = tl.exp((values - best) / temperature)
                    weights = tl.where((_rank(values) >= floor) & (weights >= min_p), weights, 0.0)
                    if finding:
                        reached = (weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= draw)
                        last = tl.max(tl.where(reached, tokens, NO_TOKEN))
                        token = tl.where(last == NO_TOKEN, token, last)
                    before += tl.sum(weights)
                draw *= before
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
    VOCABULARY: tl.constexpr, MAX_LOGPROBS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    if row < tl.load(count):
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
