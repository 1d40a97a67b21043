"""Chooses the settings that the user left open so that a run fits. Given settings never change."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB, ceil_div
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.table import cache_buffers
from xpu_llm.spec.shards import shard_shapes

# Tokens per step and requests at once: a GPU's default, the CPU's, then what they may shrink to.
GPU_STEP_TOKENS = 2048
_GPU_BATCH = (GPU_STEP_TOKENS, 256)
_BATCHES = ((256, 64), (64, 16), (16, 4))
# An open context shrinks to the first figure before an open batch does, and never below the second.
_USEFUL_CONTEXT = 2048
_SHORTEST_CONTEXT = 512
# Without --memory-limit a cache in the host's memory takes the first figure, or up to the second
# if one request needs it.
_MODEST_CACHE_BYTES = 1 * GIB
_MODEST_REQUEST_BYTES = 4 * GIB
# A recurrent state is held whether or not it is in use. An open batch leaves the states this share.
_SHARE_FOR_STATES = 1 / 6
_MODEST_STATE_BYTES = 2 * GIB
# A request leaves one near the end of its prompt, and one near the end of its reply.
_SNAPSHOTS_PER_REQUEST = 2
_LEAST_SNAPSHOTS = 4


def plan(config: RunConfig) -> Plan:
    """The roomiest plan that fits, or else the smallest one."""
    if not (smallest := smallest_plan(config)).fits:
        return smallest

    def fits(candidate: Plan) -> bool:
        # `serve` cannot cut one layer's cache, so an open setting must not make that necessary.
        return candidate.fits and (smallest.needs_cutting or not candidate.needs_cutting)

    asked, longest = config.limits, _longest_context(config)
    useful = asked.max_model_len or min(longest, _USEFUL_CONTEXT)
    is_on_cpu = config.budget.gpu is None or config.budget.gpu.kind == "cpu"
    batches = list(_BATCHES) if is_on_cpu else [_GPU_BATCH, *_BATCHES]
    batches = [_within_share_for_states(config, batch) for batch in batches]
    batch = next((batch for batch in batches if fits(_least(config, useful, batch))), _BATCHES[-1])
    context = largest(
        smallest.limits.max_model_len, longest, lambda context: fits(_least(config, context, batch))
    )
    chosen = _least(config, context, batch)
    if asked.kv_blocks is not None:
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
    context = config.limits.max_model_len or _SHORTEST_CONTEXT
    return _least(config, min(context, _longest_context(config)), _BATCHES[-1])


def largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The largest value from `low` to `high` for which `holds` is true; `low` if there is none."""
    if holds(high):
        return high
    return low + bisect_left(range(low + 1, high), True, key=lambda value: not holds(value))


def _least(config: RunConfig, context: int, batch: tuple[int, int]) -> Plan:
    asked, users = config.limits, config.limits.users or 1
    sequences = asked.max_num_seqs or asked.users or batch[1]
    if (snapshots := asked.state_snapshots) is None:
        snapshots = max(_SNAPSHOTS_PER_REQUEST * sequences, _LEAST_SNAPSHOTS)
    cap = config.budget.allocation_cap
    limits = Limits(
        threads=asked.threads,
        max_model_len=context,
        max_num_batched_tokens=asked.max_num_batched_tokens or max(batch[0], users),
        max_num_seqs=sequences,
        block_size=asked.block_size,
        kv_blocks=asked.kv_blocks or users * ceil_div(context, asked.block_size),
        parallel=asked.parallel,
        swaps=asked.swaps,
        swap_bytes=asked.swap_bytes,
        max_queued_requests=asked.max_queued_requests,
        state_snapshots=snapshots,
        max_allocation_bytes=cap and cap - cap % config.traits.page_bytes,
    )
    return Plan(config, config.precision.resolve(config.model.dtype, config.model.stored), limits)


def _stays_modest(config: RunConfig) -> bool:
    return config.budget.is_one_memory and config.budget.limit_bytes is None


def _within_share_for_states(config: RunConfig, batch: tuple[int, int]) -> tuple[int, int]:
    ranks = 1 if config.budget.is_one_memory else config.limits.parallel.ranks
    room = _SHARE_FOR_STATES * ranks * config.budget.device_bytes
    room = min(room, _MODEST_STATE_BYTES) if _stays_modest(config) else room

    def is_within(sequences: int) -> bool:
        return _cache_bytes(_least(config, _SHORTEST_CONTEXT, (batch[0], sequences)), Kind.STATE) <= room

    return batch[0], largest(_BATCHES[-1][1], batch[1], is_within)


def _cache_bytes(plan: Plan, kind: Kind = Kind.KV_CACHE) -> int:
    """Over all ranks."""
    return sum(
        buffer.bytes * len(buffer.layers) * len(shard.ranks)
        for shard in shard_shapes(plan.config.model, plan.precision, plan.limits.parallel)
        for buffer in cache_buffers(plan.precision, shard, plan.limits, plan.config.traits)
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
            return (
                _cache_bytes(_least(alone, blocks * asked.block_size, _BATCHES[0])) <= _MODEST_REQUEST_BYTES
            )

        return min(context, largest(1, ceil_div(context, asked.block_size), is_modest) * asked.block_size)
    return context
