"""The recurrent mixers. A program follows one sequence from its first token of the step to its last."""

import triton
import triton.language as tl

from xpu_llm.backends.triton.kernels.activations import activate, sigmoid, softplus
from xpu_llm.backends.triton.kernels.overlap import let_next_start, wait
from xpu_llm.backends.triton.kernels.rounding import store_rounded


@triton.jit
def _inputs(x, tail, has_tail, tokens, first, channels, inside, CHANNELS, STRIDE, TAPS):
    """Those before the step's first token come from the tail."""
    new = tl.load(x + tokens.to(tl.int64) * STRIDE + channels, inside & (tokens >= first), 0.0)
    old = tl.load(
        tail + (tokens - first + TAPS - 1) * CHANNELS + channels, inside & (tokens < first) & has_tail, 0.0
    )
    return tl.where(tokens >= first, new, old)


@triton.jit
def convolve(
    sequence_count, query_starts, sources, targets, snapshots, x, taps, bias, tails, out,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    let_next_start(OVERLAPS)
    wait(OVERLAPS)
    TAIL: tl.constexpr = (TAPS - 1) * CHANNELS
    channels, sequence = (
        tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :],
        tl.program_id(1),
    )
    if sequence < tl.load(sequence_count):
        first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        source = tl.load(sources + sequence)
        tail, target = (
            tails + source.to(tl.int64) * TAIL,
            tails + tl.load(targets + sequence).to(tl.int64) * TAIL,
        )
        for start in range(first, end, TILE_TOKENS):
            tokens = start + tl.arange(0, TILE_TOKENS)[:, None]
            inside = (tokens < end) & (channels < CHANNELS)
            snapshot = tl.load(snapshots + tokens, tokens < end, -1).to(tl.int64)
            total = tl.zeros((TILE_TOKENS, TILE_CHANNELS), tl.float32)
            if bias is not None:
                total += tl.load(bias + channels, channels < CHANNELS, 0.0)
            for tap in tl.static_range(TAPS):
                at = tokens + tap + 1 - TAPS
                inputs = _inputs(x, tail, source >= 0, at, first, channels, inside, CHANNELS, STRIDE, TAPS)
                total += inputs.to(tl.float32) * tl.load(
                    taps + channels * TAPS + tap, channels < CHANNELS, 0.0
                )
                if tap > 0:
                    tl.store(
                        tails + snapshot * TAIL + (tap - 1) * CHANNELS + channels,
                        inputs,
                        inside & (snapshot >= 0),
                    )
            store_rounded(
                out + tokens.to(tl.int64) * CHANNELS + channels, activate(total, ACTIVATION), inside
            )
        # The oldest first, and each after all threads have read it, since the target may be the source.
        for row in tl.static_range(TAPS - 1):
            latest = end + row + 1 - TAPS + channels * 0
            kept = _inputs(
                x, tail, source >= 0, latest, first, channels, channels < CHANNELS, CHANNELS, STRIDE, TAPS
            )
            tl.debug_barrier()
            tl.store(target + row * CHANNELS + channels, kept, channels < CHANNELS)


@triton.jit
def _unit(head, dims, KEY_DIM):
    values = tl.load(head + dims, dims < KEY_DIM, 0.0).to(tl.float32)
    return values / tl.sqrt(tl.sum(values * values) + 1e-6)


@triton.jit
def delta_rule(
    sequence_count, query_starts, sources, targets, snapshots, qkv, rates, decay, states, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr, TILE_VALUES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A strip of one head's value dimensions stays in registers. A state is [head, key, value]."""
    let_next_start(OVERLAPS)
    wait(OVERLAPS)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    STATE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    if sequence < tl.load(sequence_count):
        keys, values = tl.arange(0, TILE_KEYS), tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)
        strip = states + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
        inside = (keys[:, None] < KEY_DIM) & (values[None, :] < VALUE_DIM)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(strip + source * STATE, inside & (source >= 0), 0.0)
        rate, offset = tl.exp(tl.load(decay + head)), tl.load(decay + HEADS + head)
        first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        row = qkv + first.to(tl.int64) * (2 * KEY_WIDTH + HEADS * VALUE_DIM)
        result = out + (first.to(tl.int64) * HEADS + head) * VALUE_DIM
        for token in range(first, end):
            own = row + head // (HEADS // KEY_HEADS) * KEY_DIM
            query, key = _unit(own, keys, KEY_DIM), _unit(own + KEY_WIDTH, keys, KEY_DIM)
            value = tl.load(row + 2 * KEY_WIDTH + head * VALUE_DIM + values, values < VALUE_DIM, 0.0)
            write = sigmoid(tl.load(rates + token * 2 * HEADS + head))
            state *= tl.exp(-rate * softplus(tl.load(rates + (token * 2 + 1) * HEADS + head) + offset))
            change = (value.to(tl.float32) - tl.sum(state * key[:, None], 0)) * write
            state += key[:, None] * change[None, :]
            mixed = tl.sum(state * query[:, None], 0) * KEY_DIM**-0.5
            store_rounded(result + values, mixed, values < VALUE_DIM)
            snapshot = tl.load(snapshots + token).to(tl.int64)
            if snapshot >= 0:
                tl.store(strip + snapshot * STATE, state, inside)
            row += 2 * KEY_WIDTH + HEADS * VALUE_DIM
            result += HEADS * VALUE_DIM
        tl.store(strip + tl.load(targets + sequence).to(tl.int64) * STATE, state, inside)


@triton.jit
def selective_scan(
    sequence_count, query_starts, sources, targets, snapshots, x, steps, decay, states, out,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    STEPS_STRIDE: tl.constexpr, TILE_KEYS: tl.constexpr, TILE_VALUES: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Its state is cut into strips as the delta rule's is."""
    let_next_start(OVERLAPS)
    wait(OVERLAPS)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = HEADS * VALUE_DIM
    head, sequence = tl.program_id(1), tl.program_id(2)
    if sequence < tl.load(sequence_count):
        keys, values = tl.arange(0, TILE_KEYS), tl.program_id(0) * TILE_VALUES + tl.arange(0, TILE_VALUES)
        strip = states + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
        inside = (keys[:, None] < KEY_DIM) & (values[None, :] < VALUE_DIM)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(strip + source * (WIDTH * KEY_DIM), inside & (source >= 0), 0.0)
        rate, offset = tl.exp(tl.load(decay + head)), tl.load(decay + HEADS + head)
        skip, first = tl.load(decay + 2 * HEADS + head), tl.load(query_starts + sequence)
        row, result = x + first.to(tl.int64) * (WIDTH + 2 * KEY_WIDTH), out + first.to(tl.int64) * WIDTH
        own_step = steps + first.to(tl.int64) * STEPS_STRIDE + head
        for token in range(first, tl.load(query_starts + sequence + 1)):
            own = row + WIDTH + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
            key, query = tl.load(own, keys < KEY_DIM, 0.0), tl.load(own + KEY_WIDTH, keys < KEY_DIM, 0.0)
            value = tl.load(row + head * VALUE_DIM + values, values < VALUE_DIM, 0.0).to(tl.float32)
            step = softplus(tl.load(own_step).to(tl.float32) + offset)
            state = state * tl.exp(-rate * step) + key.to(tl.float32)[:, None] * (value * step)[None, :]
            mixed = tl.sum(state * query.to(tl.float32)[:, None], 0) + skip * value
            store_rounded(result + head * VALUE_DIM + values, mixed, values < VALUE_DIM)
            snapshot = tl.load(snapshots + token).to(tl.int64)
            if snapshot >= 0:
                tl.store(strip + snapshot * (WIDTH * KEY_DIM), state, inside)
            row += WIDTH + 2 * KEY_WIDTH
            result += WIDTH
            own_step += STEPS_STRIDE
        tl.store(strip + tl.load(targets + sequence).to(tl.int64) * (WIDTH * KEY_DIM), state, inside)
