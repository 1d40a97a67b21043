"""Chooses the settings that the user left open so that a run fits. Given settings never change."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from xpu_llm.memory.table import Buffer, Kind, buffers, kv_bytes_per_token, total_bytes
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import Precision, RequestedPrecision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.run import Limits, RequestedLimits
from xpu_llm.spec.sizes import GIB, ceil_div

# Tokens per step and requests at once: the default, then what an open setting may shrink to.
_BATCH_SIZES = ((256, 64), (64, 16), (16, 4))
_SHORTEST_CHOSEN_CONTEXT = 512
# Without --memory-limit the cache takes the first figure, or up to the second if one request needs it.
_MODEST_CACHE_BYTES = 1 * GIB
_MODEST_REQUEST_BYTES = 4 * GIB
_SHARE_OF_AVAILABLE = 0.9


@dataclass(frozen=True)
class Budget:
    available_bytes: int
    limit_bytes: int | None = None

    @property
    def bytes(self) -> int:
        offered = int(self.available_bytes * _SHARE_OF_AVAILABLE)
        return offered if self.limit_bytes is None else min(offered, self.limit_bytes)


@dataclass(frozen=True)
class Wish:
    """A run as the user described it."""

    model: ModelSpec
    precision: RequestedPrecision
    limits: RequestedLimits
    traits: BackendTraits
    budget: Budget


@dataclass(frozen=True)
class Plan:
    wish: Wish
    precision: Precision
    limits: Limits

    @cached_property
    def buffers(self) -> list[Buffer]:
        return buffers(self.wish.model, self.precision, self.limits, self.wish.traits)

    @property
    def peak_bytes(self) -> int:
        # The serving buffers exist before loading starts, so the two lifetimes add up.
        return total_bytes(self.buffers, self.wish.traits)

    @property
    def holds_one_request(self) -> bool:
        return self.limits.kv_blocks >= self.limits.blocks_per_request

    @property
    def fits(self) -> bool:
        return self.holds_one_request and self.peak_bytes <= self.wish.budget.bytes

    def bytes_of(self, kind: Kind) -> int:
        return total_bytes((buffer for buffer in self.buffers if buffer.kind is kind), self.wish.traits)

    def with_blocks(self, kv_blocks: int) -> "Plan":
        return replace(self, limits=replace(self.limits, kv_blocks=kv_blocks))


def plan(wish: Wish) -> Plan:
    """The roomiest plan that fits, or else the smallest one."""
    asked, model = wish.limits, wish.model
    precision = wish.precision.resolve(model.dtype)
    block_bytes = asked.block_size * kv_bytes_per_token(model, precision)
    longest = _longest_context(wish, block_bytes)
    shortest = asked.max_model_len or min(longest, _SHORTEST_CHOSEN_CONTEXT)

    def least(context: int) -> Plan:
        limits = Limits(
            threads=asked.threads,
            max_model_len=context,
            max_num_batched_tokens=asked.max_num_batched_tokens or tokens,
            max_num_seqs=asked.max_num_seqs or sequences,
            block_size=asked.block_size,
            kv_blocks=asked.kv_blocks or ceil_div(context, asked.block_size),
        )
        return Plan(wish, precision, limits)

    for tokens, sequences in _BATCH_SIZES:  # noqa: B007 (`least` reads them)
        if least(shortest).fits:
            break
    else:
        return least(shortest)
    chosen = least(largest(shortest, longest, lambda context: least(context).fits))
    if asked.kv_blocks is not None:
        return chosen
    fewest = chosen.limits.kv_blocks
    most = fewest * chosen.limits.max_num_seqs
    if wish.budget.limit_bytes is None:
        most = min(most, max(fewest, _MODEST_CACHE_BYTES // block_bytes))
    return chosen.with_blocks(largest(fewest, most, lambda blocks: chosen.with_blocks(blocks).fits))


def largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The largest value from `low` to `high` for which `holds` is true; `low` if there is none."""
    if holds(high):
        return high
    return low + bisect_left(range(low + 1, high), True, key=lambda value: not holds(value))


def _longest_context(wish: Wish, block_bytes: int) -> int:
    asked, context = wish.limits, wish.model.context_length
    if asked.max_model_len is not None:
        if asked.max_model_len > context:
            raise InputError(
                f"--max-model-len {asked.max_model_len} is beyond the model's context of {context} tokens."
            )
        return asked.max_model_len
    if asked.kv_blocks is not None:
        return min(context, asked.kv_blocks * asked.block_size)
    if wish.budget.limit_bytes is None:
        return min(context, max(1, _MODEST_REQUEST_BYTES // block_bytes) * asked.block_size)
    return context
