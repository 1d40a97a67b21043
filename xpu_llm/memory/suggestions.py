"""Flags that would make a refused run fit. Each suggestion is checked by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from xpu_llm.base.run import ParallelConfig
from xpu_llm.base.sizes import DTYPE_BYTES, GIB, MIB, ceil_div
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.quant.format_names import NARROW_CACHE_NAMES
from xpu_llm.quant.formats import SYM_INT4, SYM_INT8

_MOST_UTILIZATION_PERCENT = 95
_MOST_GPUS = 64


@dataclass(frozen=True)
class Suggestion:
    flags: tuple[str, ...]
    cost: str


@dataclass(frozen=True)
class _Change:
    """A flag, and the field of the config that it sets."""

    flag: str
    text: object
    cost: str
    part: str | None  # None: the config itself
    field: str
    value: Any

    def apply(self, config: RunConfig) -> RunConfig:
        if self.part is None:
            return replace(config, **{self.field: self.value})
        return replace(config, **{self.part: replace(getattr(config, self.part), **{self.field: self.value})})


_Ladder = Sequence[_Change]  # one kind of sacrifice, the mildest step first


def suggestions(refused: Plan) -> list[Suggestion]:
    """For each kind of sacrifice the mildest that suffices, the cheapest kind first; else several at once."""
    here = [ladder for build in _SAME_HARDWARE if (ladder := list(build(refused)))]
    gpus = list(_more_gpus(refused))
    found = [changes for ladder in here if (changes := _mildest(refused.config, [ladder]))]
    if not found:
        found.append(_mildest(refused.config, here))
    if gpus:
        found.append(_mildest(refused.config, [gpus]))
        found.append([] if any(found) else _mildest(refused.config, [*here, gpus]))
    return [
        Suggestion(
            tuple(word for change in changes for word in (change.flag, str(change.text))),
            ", ".join(change.cost for change in changes),
        )
        for changes in found
        if changes
    ]


def _mildest(config: RunConfig, ladders: Sequence[_Ladder]) -> list[_Change]:
    """Starts at the far end of every ladder, then gives back what it can, the dearest sacrifice first."""

    def fits(steps: Sequence[_Change | None]) -> bool:
        return smallest_plan(
            reduce(lambda config, step: step.apply(config) if step else config, steps, config)
        ).fits

    chosen: list[_Change | None] = [ladder[-1] for ladder in ladders]
    if not fits(chosen):
        return []
    for index in reversed(range(len(ladders))):
        steps = [None, *ladders[index][:-1]]
        at = bisect_left(steps, True, key=lambda step: fits([*chosen[:index], step, *chosen[index + 1 :]]))
        if at < len(steps):
            chosen[index] = steps[at]
    return [step for step in chosen if step]


def _round_values_below(value: int | None, least: int) -> Iterator[int]:
    """Four to an octave, the largest first: 8192, 7168, 6144, 5120, 4096, 3584 and so on."""
    values = {(eighths << shift) >> 3 for shift in range(32) for eighths in (5, 6, 7, 8)}
    return iter(
        sorted((candidate for candidate in values if least <= candidate < (value or 0)), reverse=True)
    )


def _lower(field: str, least: int, cost: str) -> Callable[[Plan], Iterator[_Change]]:
    """Only for a setting that the user gave: the planner has already lowered the open ones."""

    def ladder(refused: Plan) -> Iterator[_Change]:
        floor = max(least, refused.config.limits.users or 1) if field == "max_num_seqs" else least
        for value in _round_values_below(getattr(refused.config.limits, field), floor):
            yield _Change(f"--{field.replace('_', '-')}", value, cost, "limits", field, value)

    return ladder


def _higher_limit(refused: Plan) -> Iterator[_Change]:
    limit, mebibytes = refused.config.budget.limit_bytes, ceil_div(refused.host.peak_bytes, MIB)
    if limit is not None and limit < mebibytes * MIB:
        yield _Change(
            "--memory-limit", f"{mebibytes}MiB", "more memory", "budget", "limit_bytes", mebibytes * MIB
        )


def _higher_utilization(refused: Plan) -> Iterator[_Change]:
    budget = refused.config.budget
    if budget.gpu is not None:
        for percent in range(int(budget.utilization * 100) + 1, _MOST_UTILIZATION_PERCENT + 1):
            share = percent / 100
            yield _Change(
                "--gpu-memory-utilization", share, "less room for others", "budget", "utilization", share
            )


def _smaller_swap(refused: Plan) -> Iterator[_Change]:
    if refused.host.by_kind[Kind.SWAP] and not refused.fits_host:
        per_rank = ceil_div(refused.host.by_kind[Kind.SWAP], refused.limits.parallel.ranks * GIB)
        for size in (*_round_values_below(per_rank, 1), 0):
            yield _Change("--swap-space", size, "more recomputation", "limits", "swap_bytes", size * GIB)


def _fewer_snapshots(refused: Plan) -> Iterator[_Change]:
    if refused.device.by_kind[Kind.STATE] and (snapshots := refused.limits.state_snapshots):
        for count in (*_round_values_below(snapshots, 1), 0):
            yield _Change("--state-snapshots", count, "less prefix reuse", "limits", "state_snapshots", count)


def _no_draft_model(refused: Plan) -> Iterator[_Change]:
    if refused.config.draft is not None:
        yield _Change("--speculative-config", '{"method":"ngram"}', "no draft model", None, "draft", None)


def _other_cache(refused: Plan) -> Iterator[_Change]:
    asked = refused.config.limits
    needed = refused.limits.blocks_per_request * (asked.users or 1)
    if asked.kv_blocks not in (None, needed):
        for blocks in (*_round_values_below(asked.kv_blocks, needed + 1), needed):
            cost = "a smaller KV cache" if blocks < refused.limits.kv_blocks else "a larger KV cache"
            yield _Change("--num-gpu-blocks-override", blocks, cost, "limits", "kv_blocks", blocks)


def _narrower_cache(refused: Plan) -> Iterator[_Change]:
    # fp8 is less exact than int8, and smaller only by int8's scales.
    for name in ("float16", "int8", "fp8"):
        if DTYPE_BYTES[dtype := NARROW_CACHE_NAMES.get(name, name)] < DTYPE_BYTES[refused.precision.kv_dtype]:
            cost = f"{8 * DTYPE_BYTES[dtype]}-bit KV cache"
            yield _Change("--kv-cache-dtype", name, cost, "precision", "kv_dtype", dtype)


def _fewer_bits(refused: Plan) -> Iterator[_Change]:
    if refused.config.model.stored is None:
        for name, bits in (("bfloat16", 16), (SYM_INT8.name, SYM_INT8.bits), (SYM_INT4.name, SYM_INT4.bits)):
            if bits < refused.precision.layers.bits:
                yield _Change("--load-in-low-bit", name, f"{bits}-bit weights", "precision", "low_bit", name)


def _more_gpus(refused: Plan) -> Iterator[_Change]:
    parallel = refused.limits.parallel
    if not refused.config.budget.is_one_memory and not refused.fits_device:
        most = min(refused.config.model.fewest_heads, _MOST_GPUS // parallel.pipeline)
        for size in range(parallel.tensor + 1, most + 1):
            wider = ParallelConfig(size, parallel.pipeline)
            yield _Change("--tensor-parallel-size", size, f"{wider.ranks} GPUs", "limits", "parallel", wider)


_SAME_HARDWARE = (
    _higher_limit,
    _higher_utilization,
    _smaller_swap,
    _no_draft_model,
    _other_cache,
    _fewer_snapshots,
    _lower("max_num_batched_tokens", 16, "smaller steps"),
    _lower("max_num_seqs", 1, "fewer requests at once"),
    _lower("max_model_len", 256, "shorter context"),
    _lower("users", 1, "fewer users"),
    _narrower_cache,
    _fewer_bits,
)
