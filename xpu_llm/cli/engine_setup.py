"""From a plan to what each rank's process is told."""

import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xpu_llm.cli.device import backend_name
from xpu_llm.cli.placement import Placement
from xpu_llm.engine.messages import Setup
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.replanning import plan_restart
from xpu_llm.spec.devices import CardUse
from xpu_llm.spec.errors import InputError, RefusedError

_COLLECTIVES_VARIABLE = "XPU_LLM_COLLECTIVES"

_log = logging.getLogger(__name__)


def first_setups(
    options: Namespace, planned: Plan, placement: Placement, config: Path, weights: Sequence[Path] | None
) -> list[Setup]:
    if (collectives := os.environ.get(_COLLECTIVES_VARIABLE, "").lower()) not in ("", "auto", "gloo"):
        raise InputError(f"{_COLLECTIVES_VARIABLE} must be auto or gloo, not {collectives!r}.")
    return [
        Setup(
            config_path=str(config.absolute()),
            weight_paths=None if weights is None else [str(path.absolute()) for path in weights],
            backend=backend_name(options, planned.wish.budget.card),
            precision=planned.precision,
            limits=planned.limits,
            reuse_prefixes=options.enable_prefix_caching,
            overlap=options.async_scheduling and rank == 0 and planned.limits.split.pipeline == 1,
            card_use=_card_use(options, planned, rank),
            environment={
                **planned.wish.traits.environment,
                **placement.environment(planned.wish.budget, rank),
            },
            rank=rank,
            links_through_host=collectives == "gloo",
        )
        for rank in range(planned.limits.split.ranks)
    ]


def restart_setups(
    options: Namespace, setups: Sequence[Setup], first: Plan, placement: Placement, name: str
) -> list[Setup]:
    planned = plan_restart(first, placement.later_budget(first.wish.budget))
    if not (planned.fits or options.allow_overcommit):
        raise RefusedError(f"Out of memory: too little is free now. {report.verdict(planned, name)}")
    if planned.limits != first.limits:
        lines = report.verdict(planned, name), report.capacity(planned)
        _log.warning("Less memory is free now, so the run is planned again. %s %s", *lines)
    return [
        replace(setup, limits=planned.limits, card_use=_card_use(options, planned, setup.rank))
        for setup in setups
    ]


def _card_use(options: Namespace, planned: Plan, rank: int) -> CardUse | None:
    budget = planned.wish.budget.of_rank(rank, planned.limits.split.ranks)
    if budget.card is None:
        return None
    used_bytes = planned.host.peak_bytes if budget.is_one_memory else planned.of_rank(rank).peak_bytes
    planned_bytes, spare_bytes = planned.allocator_bytes(rank), max(0, budget.device_bytes - used_bytes)
    return CardUse(
        budget.card, planned_bytes, planned_bytes + spare_bytes, not options.enforce_eager, rank=rank
    )
