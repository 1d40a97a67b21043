"""Chooses the settings that the user left open so that a run fits. Given settings never change."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits, Offload
from xpu_llm.base.search import largest
from xpu_llm.base.sizes import GIB, MIB, ceil_div
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.buffers.caches import cache_buffers
from xpu_llm.memory.buffers.offloaded import LEAST_STREAMED_TOKENS
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.splits import Splits
from xpu_llm.spec.shards import shard_shapes


class _Batch(NamedTuple):
    tokens: int  # per step
    sequences: int


GPU_STEP_TOKENS = 2048
LEAN_STEP_TOKENS = 256
USEFUL_CONTEXT = 8192
LONG_CONTEXT = 32768
# What an open batch may be. It goes below the lean one only for a context that is short anyway.
_STEP_TOKENS = (GPU_STEP_TOKENS, 1024, 512, 256)
_SEQUENCES = (256, 128, 64, 32, 16, 8, 4)
_CPU_BATCH, _LEAN_BATCH, _SMALL_BATCH, _SMALLEST_BATCH = (
    _Batch(256, 64),
    _Batch(LEAN_STEP_TOKENS, 4),
    _Batch(64, 4),
    _Batch(16, 4),
)
_SHORT_CONTEXT = 2048
_SHORTEST_CONTEXT = 512
# How much of the context each must leave. Large steps speed up every prompt; slots may stay idle.
_LEFT_BY_STEPS, _LEFT_BY_SLOTS = 0.9, 0.97
# Without --memory-limit a cache in the host's memory takes the first figure, or up to the second
# if one request needs it.
_MODEST_CACHE_BYTES = 1 * GIB
_MODEST_REQUEST_BYTES = 4 * GIB
# A recurrent state is held whether or not it is in use. An open batch leaves the states this share.
_SHARE_FOR_STATES = 1 / 6
_MODEST_STATE_BYTES = 2 * GIB
# Beside offloaded experts, each slot pushes more of them off the GPU.
_OFFLOADING_SEQUENCES, _OFFLOADING_SHARE_FOR_STATES = 16, 1 / 32
# A request leaves one near the end of its prompt, and one near the end of its reply.
_SNAPSHOTS_PER_REQUEST = 2
_LEAST_SNAPSHOTS = 4
_ENCODER_STEP_FACTOR = 4
_STATES_FOR_DRAFTS = 4  # one request's, and those before each of three draft tokens
# An open second tier takes at most so much, and this share of the main memory that the run leaves.
_MOST_SECOND_TIER_BYTES, _MODEST_SECOND_TIER_BYTES = 8 * GIB, 2 * GIB
_SHARE_FOR_SECOND_TIER = 1 / 3
_SMALL_SECOND_TIER_BYTES = 768 * MIB  # for a user who has fixed the size of a cache in the same memory

_Test = Callable[[Plan], bool]


def plan(config: RunConfig) -> Plan:
    """The roomiest plan that fits, or else the smallest one."""
    if not (plain := _plan(config.plain)).fits:
        return plain
    plain = _with_vision(plain)
    drafting = (other for other in map(_plan, _drafting(plain)) if _has_room(other, plain))
    return _with_second_tier(next(drafting, plain))


def _with_vision(text: Plan) -> Plan:
    if (vision := text.config.optional_vision) is None:
        return text
    for images in vision.choices:
        if (why_not := _why_no_images(seeing := _plan(text.config.with_images(images)), text)) is None:
            return seeing
    return replace(text, config=replace(text.config, why_no_images=why_not))


def _why_no_images(seeing: Plan, text: Plan) -> str | None:
    """Unasked, images are worth an open context beyond a useful one, but not a model's leaving the GPU."""
    config, before, after = seeing.config, text.limits, seeing.limits
    model, parallel = config.model, after.parallel
    assert config.optional_vision is not None
    assert after.images is not None
    vision, is_asked = config.optional_vision.spec, config.optional_vision.is_asked
    if not seeing.fits or seeing.needs_cutting > text.needs_cutting:
        return "there is no room for the vision tower"
    if vision.spans and after.max_num_batched_tokens < (tokens := after.images.tile_tokens):
        return f"an image takes {tokens} tokens in one step, which is more than --max-num-batched-tokens"
    first_stage = parallel.layers_of(0, len(model.layers))
    if (deepstack := vision.deepstack) and (parallel.offload.layers or len(first_stage) < deepstack):
        return f"its vision tower feeds its first {deepstack} layers, which are not all on the first device"
    costs_much = (
        after.max_model_len < min(before.max_model_len, USEFUL_CONTEXT)
        or after.max_num_batched_tokens < min(before.max_num_batched_tokens, LEAN_STEP_TOKENS)
        or bool(parallel.offload) > bool(before.parallel.offload)
    )
    if costs_much and not is_asked:
        return "the vision tower would cost context or speed. --limit-mm-per-prompt image=4 accepts that"
    return None


def _drafting(plain: Plan) -> Iterator[RunConfig]:
    """With what is optional, the most first."""
    config = replace(plain.config, limits=replace(plain.config.limits, takes_drafts=True))
    if config.optional_mtp:
        yield replace(config, model=replace(config.model, mtp_layers=config.optional_mtp))
    # Prompt lookup makes do with the states of idle slots, if there can be any.
    if config.may_draft and plain.limits.sequences_per_step == 1 and _cache_bytes(plain, Kind.STATE):
        yield config


def _has_room(drafting: Plan, plain: Plan) -> bool:
    """Speed is worth the far end of a context that was left open, and nothing else."""
    before, after = plain.limits, drafting.limits
    return (
        drafting.fits
        and drafting.needs_cutting <= plain.needs_cutting
        and after.parallel == before.parallel
        and after.max_model_len >= min(before.max_model_len, LONG_CONTEXT)
        and after.max_num_batched_tokens >= min(before.max_num_batched_tokens, LEAN_STEP_TOKENS)
    )


def _with_second_tier(planned: Plan) -> Plan:
    """Left open, it takes only main memory that nothing else wants."""
    config, asked, limits = planned.config, planned.config.limits, planned.limits
    if asked.second_tier_bytes is not None:
        return planned
    if _cache_bytes(planned, Kind.STATE) and not limits.state_snapshots:
        return planned
    is_one_memory, budget = config.budget.is_one_memory, planned.budget
    most = _MODEST_SECOND_TIER_BYTES if is_one_memory else _MOST_SECOND_TIER_BYTES
    if is_one_memory and (asked.kv_blocks or (asked.max_model_len and asked.max_num_seqs)):
        most = _SMALL_SECOND_TIER_BYTES
    most = min(most, planned.second_tier.usual_bytes(beside_cache=not is_one_memory))
    if (offered := replace(budget, limit_bytes=None).host_bytes) is not None:
        most = min(most, max(0, int(_SHARE_FOR_SECOND_TIER * (offered - planned.host.peak_bytes))))
    size = MIB * largest(
        0, ceil_div(most, MIB), lambda n: planned.with_limits(second_tier_bytes=n * MIB).fits
    )
    tiered = planned.with_limits(second_tier_bytes=size)
    least_tokens = min(limits.max_model_len, _SHORTEST_CONTEXT)
    return tiered if tiered.second_tier.tokens >= least_tokens else planned


def _plan(config: RunConfig) -> Plan:
    if not (smallest := smallest_plan(config)).fits:
        return smallest

    def fits(candidate: Plan) -> bool:
        # `serve` cannot cut one layer's cache, so an open setting must not make that necessary.
        return candidate.fits and (smallest.needs_cutting or not candidate.needs_cutting)

    splits = Splits(config)
    useful = config.limits.max_model_len or min(_longest_context(config), USEFUL_CONTEXT)
    chosen = _roomiest(smallest, fits)
    if splits.is_open and not fits(_least(config, useful, _LEAN_BATCH, Offload())):
        chosen = next(filter(fits, _offloading(splits, chosen.limits.max_model_len)), chosen)
    if config.limits.kv_blocks is not None:
        return chosen
    fewest = chosen.limits.kv_blocks
    most = chosen.limits.blocks_per_request * chosen.limits.max_num_seqs
    if _stays_modest(config):
        most = largest(
            fewest, most, lambda n: _cache_bytes(chosen.with_limits(kv_blocks=n)) <= _MODEST_CACHE_BYTES
        )
    return chosen.with_limits(
        kv_blocks=largest(fewest, most, lambda n: fits(chosen.with_limits(kv_blocks=n)))
    )


def smallest_plan(config: RunConfig) -> Plan:
    """The weights, one step at the full token budget, and a full-length request for each user. It decides."""
    return _with_split(config, config.limits.max_model_len or _SHORTEST_CONTEXT, _SMALLEST_BATCH)


def useful_plan(config: RunConfig, context: int = USEFUL_CONTEXT) -> Plan:
    """If this one fits, `plan` gives the context that the user asked for, or else a useful one."""
    if config.limits.max_model_len is not None:
        return smallest_plan(config)
    return _with_split(config, context, _LEAN_BATCH)


def _with_split(config: RunConfig, context: int, batch: _Batch) -> Plan:
    splits = Splits(config)
    plan_with = partial(_least, config, min(context, _longest_context(config)), batch)
    if not splits.is_open:
        return plan_with(splits.given)
    least = splits.least(plan_with)
    # Whoever asks about a GPU that is elsewhere should hear what it lacks, not what this machine does.
    return plan_with(Offload()) if config.budget.host_bytes is None and not least.fits_host else least


def _roomiest(smallest: Plan, fits: _Test) -> Plan:
    """With the same split. The context comes first, then larger steps, then more requests at once."""
    config, offload = smallest.config, smallest.limits.parallel.offload
    shortest, longest = smallest.limits.max_model_len, _longest_context(config)
    useful = config.limits.max_model_len or min(longest, USEFUL_CONTEXT)
    streams = fits(_least(config, useful, _LEAN_BATCH, offload, streams=True))

    def at(context: int, batch: _Batch) -> Plan:
        return _least(config, context, batch, offload, streams)

    def reach(batch: _Batch) -> int:
        return largest(shortest, longest, lambda context: fits(at(context, batch)))

    def grown(batch: _Batch, larger: list[_Batch], share_left: float) -> _Batch:
        most = reach(batch)
        marks = [mark for mark in (USEFUL_CONTEXT, LONG_CONTEXT, longest) if mark <= most]
        kept = max(shortest, int(share_left * most), *marks)
        return next((other for other in larger if fits(at(kept, other))), batch)

    short = min(useful, max(shortest, _SHORT_CONTEXT))
    batch = next((b for b in (_LEAN_BATCH, _SMALL_BATCH) if fits(at(short, b))), _SMALLEST_BATCH)
    if batch == _LEAN_BATCH:
        steps, slots = _open_batches(config, _SEQUENCES[0], _SHARE_FOR_STATES)
        batch = grown(batch, [_Batch(tokens, batch.sequences) for tokens in steps], _LEFT_BY_STEPS)
        batch = grown(batch, [_Batch(batch.tokens, count) for count in slots], _LEFT_BY_SLOTS)
    return at(reach(batch), batch)


def _offloading(splits: Splits, shortest: int) -> Iterator[Plan]:
    """The best first. A longer context than a long one would cost speed that the user did not offer."""
    config = splits.config
    longest = config.limits.max_model_len or min(_longest_context(config), LONG_CONTEXT)
    contexts = dict.fromkeys(min(longest, LONG_CONTEXT >> halvings) for halvings in range(7))
    steps, slots = _open_batches(config, _OFFLOADING_SEQUENCES, _OFFLOADING_SHARE_FOR_STATES)
    batches = [*(_Batch(tokens, slots[0]) for tokens in steps), _LEAN_BATCH]
    for context, streams, batch in product({longest: None} | contexts, (True, False), batches):
        if context >= shortest:
            yield splits.least(partial(_least, config, context, batch, streams=streams))


def _least(config: RunConfig, context: int, batch: _Batch, offload: Offload, streams: bool = False) -> Plan:
    asked, users = config.limits, config.limits.users or 1
    sequences = asked.max_num_seqs or asked.users or batch.sequences
    tokens = asked.max_num_batched_tokens or max(
        batch.tokens, users, _least_step(config, context, batch, sequences)
    )
    if (snapshots := asked.state_snapshots) is None:
        snapshots = max(_SNAPSHOTS_PER_REQUEST * sequences, _LEAST_SNAPSHOTS)
    streams = streams and asked.may_stream and any(offload.experts) and tokens >= LEAST_STREAMED_TOKENS
    cap = config.budget.allocation_cap
    limits = Limits(
        threads=asked.threads,
        max_model_len=context,
        max_num_batched_tokens=tokens,
        max_num_seqs=sequences,
        block_size=asked.block_size,
        kv_blocks=asked.kv_blocks or users * ceil_div(context, asked.block_size),
        parallel=replace(asked.parallel, offload=replace(offload, streams=streams)),
        swaps=asked.swaps,
        swap_bytes=asked.swap_bytes,
        max_queued_requests=asked.max_queued_requests,
        state_snapshots=snapshots,
        max_allocation_bytes=cap and cap - cap % config.traits.page_bytes,
        second_tier_bytes=asked.second_tier_bytes or 0,
        images=asked.images,
        draft_states=max(0, _STATES_FOR_DRAFTS - min(sequences, tokens)) * asked.takes_drafts,
    )
    return Plan(config, config.resolved_precision(), limits)


def _least_step(config: RunConfig, context: int, batch: _Batch, sequences: int) -> int:
    """Tokens that see each other need one step. An encoder's texts are short, and pack best in long steps."""
    if config.model.encoder:
        return max(context, _ENCODER_STEP_FACTOR * batch.tokens)
    images = config.limits.images
    return images.tile_tokens + sequences if images and config.model.has_spans else 0


def _stays_modest(config: RunConfig) -> bool:
    return config.budget.is_one_memory and config.budget.limit_bytes is None


def _open_batches(config: RunConfig, most_slots: int, share_for_states: float) -> tuple[list[int], list[int]]:
    """Tokens per step and requests at once, the most first."""
    is_on_cpu = config.budget.gpu is None or config.budget.gpu.kind == "cpu"
    most = _CPU_BATCH if is_on_cpu else _Batch(GPU_STEP_TOKENS, most_slots)
    ranks = 1 if config.budget.is_one_memory else config.limits.parallel.ranks
    room = share_for_states * ranks * config.budget.device_bytes
    room = min(room, _MODEST_STATE_BYTES) if _stays_modest(config) else room

    def is_within(sequences: int) -> bool:
        planned = _least(config, _SHORTEST_CONTEXT, _Batch(most.tokens, sequences), Offload())
        return _cache_bytes(planned, Kind.STATE) <= room

    slots = largest(_LEAN_BATCH.sequences, min(most.sequences, most_slots), is_within)
    steps = [tokens for tokens in _STEP_TOKENS if tokens <= most.tokens]
    return steps, [slots, *(count for count in _SEQUENCES if count < slots)]


def _cache_bytes(plan: Plan, kind: Kind = Kind.KV_CACHE) -> int:
    """Over all ranks."""
    return sum(
        buffer.bytes * len(buffer.layers) * len(shard.ranks)
        for shard in shard_shapes(plan.config.model, plan.precision, plan.limits.parallel)
        for _, buffer in cache_buffers(plan.precision, shard, plan.limits, plan.config.traits)
        if buffer.kind is kind
    )


def _longest_context(config: RunConfig) -> int:
    asked, context = config.limits, config.model.context_length
    if asked.max_model_len is not None:
        if asked.max_model_len > context:
            raise InputError(
                f"--max-model-len {asked.max_model_len} is beyond the model's context of {context} tokens."
            )
        return asked.max_model_len
    if asked.kv_blocks is not None:
        return min(context, max(1, asked.kv_blocks // (asked.users or 1)) * asked.block_size)
    if _stays_modest(config):
        alone = replace(config, limits=replace(asked, users=None, max_num_seqs=1))

        def is_modest(blocks: int) -> bool:
            planned = _least(alone, blocks * asked.block_size, _CPU_BATCH, Offload())
            return _cache_bytes(planned) <= _MODEST_REQUEST_BYTES

        return min(context, largest(1, ceil_div(context, asked.block_size), is_modest) * asked.block_size)
    return context
