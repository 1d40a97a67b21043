"""Flags that would make a refused run fit. Each suggestion is checked by planning it."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from xpu_llm.memory import sacrifices
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import USEFUL_CONTEXT, plan, smallest_plan, useful_plan
from xpu_llm.memory.sacrifices import Change, Ladder
from xpu_llm.memory.speed import Speed, estimate
from xpu_llm.memory.stages import with_stages

_SHORTEST_CONTEXT = 256
_Test = Callable[[Sequence[Change]], bool]


@dataclass(frozen=True)
class Suggestion:
    flags: tuple[str, ...]
    cost: str
    max_model_len: int
    speed: Speed | None


def suggestions(refused: Plan) -> list[Suggestion]:
    """Those for the user's own hardware come first, and of these the ones that leave a useful context."""
    found: dict[tuple[str, ...], Suggestion] = {}
    for changes in filter(None, _ways_out(refused)):
        flags = tuple(word for change in changes for word in (change.flag, str(change.text)))
        planned, cost = plan(_changed(refused.config, changes)), ", ".join(change.cost for change in changes)
        found[flags] = Suggestion(flags, cost, planned.limits.max_model_len, estimate(planned))
    return list(found.values())


def _ways_out(refused: Plan) -> Iterator[list[Change]]:
    config, asked = refused.config, refused.config.limits
    is_useful, fits = partial(_fits, useful_plan, config), partial(_fits, smallest_plan, config)
    here, to_the_last = (sacrifices.on_same_hardware(refused, n) for n in (USEFUL_CONTEXT, _SHORTEST_CONTEXT))
    four_bits = list(sacrifices.fewer_bits(refused))[-1:]

    found = _each_or_several(here, is_useful)
    yield from found
    if offload := list(sacrifices.more_offload(refused)):
        is_given = asked.offload_bytes is not None or asked.cpu_moe_layers is not None
        alone = _offloading(config, [], offload) if is_given else []
        # Weights that the CPU reads set the speed, so they get as few bits as there are.
        yield alone or ([] if found else _offloading_with(config, four_bits, here, offload))
    if found:
        shorter = [ladder for ladder in to_the_last if ladder[0].field == "max_model_len"]
        yield _mildest(shorter, fits)
    else:
        yield from _each_or_several(to_the_last, fits)
    for hardware in (list(sacrifices.more_main_memory(refused)), list(sacrifices.more_gpus(refused))):
        if not hardware:
            continue
        alone = _mildest([hardware], is_useful)
        fewer = [] if found else _mildest([four_bits, hardware] if four_bits else [], is_useful)
        yield from (fewer, alone)
        if not (found or fewer or alone):
            yield _mildest([*here, hardware], is_useful) or _mildest([*to_the_last, hardware], fits)


def _changed(config: RunConfig, changes: Iterable[Change]) -> RunConfig:
    return with_stages(reduce(lambda config, change: change.apply(config), changes, config))


def _fits(plan_of: Callable[[RunConfig], Plan], config: RunConfig, changes: Sequence[Change]) -> bool:
    return plan_of(_changed(config, changes)).fits


def _each_or_several(ladders: Sequence[Ladder], fits: _Test) -> list[list[Change]]:
    """For each kind of sacrifice the mildest that suffices; else several at once."""
    alone = [changes for ladder in ladders if (changes := _mildest([ladder], fits))]
    return alone or list(filter(None, [_mildest(ladders, fits)]))


def _mildest(ladders: Sequence[Ladder], fits: _Test) -> list[Change]:
    """Starts at the far end of every ladder, then gives back what it can, the dearest sacrifice first."""
    chosen: list[Change | None] = [ladder[-1] for ladder in ladders]
    if not ladders or not fits(list(filter(None, chosen))):
        return []
    for index in reversed(range(len(ladders))):

        def fits_with(step: Change | None, index: int = index) -> bool:
            return fits(list(filter(None, [*chosen[:index], step, *chosen[index + 1 :]])))

        steps = [None, *ladders[index][:-1]]
        if (at := bisect_left(steps, True, key=fits_with)) < len(steps):
            chosen[index] = steps[at]
    return list(filter(None, chosen))


def _offloading(config: RunConfig, others: Sequence[Change], offload: Ladder) -> list[Change]:
    """The least that the GPU needs, if main memory holds that."""

    def planned(step: Change) -> Plan:
        return useful_plan(_changed(config, [*others, step]))

    at = bisect_left(offload, True, key=lambda step: planned(step).fits_device)
    return [*others, offload[at]] if at < len(offload) and planned(offload[at]).fits else []


def _offloading_with(
    config: RunConfig, first: list[Change], here: list[Ladder], offload: Ladder
) -> list[Change]:
    if changes := _offloading(config, first, offload):
        return changes
    ladders = [ladder for ladder in here if ladder[0].field != "low_bit"]
    others = _mildest(ladders, lambda changes: bool(_offloading(config, [*changes, *first], offload)))
    return _offloading(config, [*others, *first], offload) if others else []
