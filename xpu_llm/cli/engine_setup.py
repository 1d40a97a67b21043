"""From a plan to what each rank's process is told."""

import logging
import os
from argparse import Namespace
from collections.abc import Sequence

from msgspec.structs import replace

from xpu_llm.cli.device import backend_name
from xpu_llm.cli.placement import Placement
from xpu_llm.cli.speculation import in_effect
from xpu_llm.cli.wish import weights_source
from xpu_llm.engine.messages import Setup
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.replanning import plan_restart
from xpu_llm.spec.devices import CardUse
from xpu_llm.spec.errors import InputError, RefusedError
from xpu_llm.spec.gguf_file import is_gguf
from xpu_llm.spec.source import ModelSource

_COLLECTIVES_VARIABLE = "XPU_LLM_COLLECTIVES"

_log = logging.getLogger(__name__)


def first_setups(options: Namespace, planned: Plan, placement: Placement) -> list[Setup]:
    """Downloads what is missing."""
    if (collectives := os.environ.get(_COLLECTIVES_VARIABLE, "").lower()) not in ("", "auto", "gloo"):
        raise InputError(f"{_COLLECTIVES_VARIABLE} must be auto or gloo, not {collectives!r}.")
    files, speculative = _files(options, weights_source(options)), in_effect(options, planned.wish.model)
    first, *others = (
        Setup(
            *files,
            backend=backend_name(options, planned.wish.budget.card),
            precision=planned.precision,
            limits=planned.limits,
            reuse_prefixes=options.enable_prefix_caching,
            overlap=options.async_scheduling
            and rank == 0
            and planned.limits.split.pipeline == 1
            and not speculative,
            card_use=_card_use(options, planned, rank),
            environment={
                **planned.wish.traits.environment,
                **placement.environment(planned.wish.budget, rank),
            },
            rank=rank,
            links_through_host=collectives == "gloo",
        )
        for rank in range(planned.limits.split.ranks)
    )
    if speculative:
        if speculative.source and (draft := planned.wish.draft):
            config, weights = _files(options, speculative.source)
            limits = draft.limits(planned.limits)
            first.draft = replace(
                first, config_path=config, weight_paths=weights, precision=draft.precision, limits=limits
            )
        first.speculation = speculative.speculation
    return [first, *others]


def restart_setups(
    options: Namespace, setups: Sequence[Setup], first: Plan, placement: Placement, name: str
) -> list[Setup]:
    planned = plan_restart(first, placement.later_budget(first.wish.budget))
    if not (planned.fits or options.allow_overcommit):
        raise RefusedError(f"Out of memory: too little is free now. {report.verdict(planned, name)}")
    if planned.limits != first.limits:
        lines = report.verdict(planned, name), report.capacity(planned)
        _log.warning("Less memory is free now, so the run is planned again. %s %s", *lines)
    again = [
        replace(setup, limits=planned.limits, card_use=_card_use(options, planned, setup.rank))
        for setup in setups
    ]
    if (small := again[0].draft) and (draft := planned.wish.draft):
        again[0].draft = replace(small, limits=draft.limits(planned.limits), card_use=again[0].card_use)
    return again


def _files(options: Namespace, source: ModelSource) -> tuple[str, list[str] | None]:
    """What describes a model, and its weights."""
    config = source.config_file()
    if options.load_format == "dummy":
        return str(config.absolute()), None
    weights = [config] if is_gguf(config) else source.weight_files()
    return str(config.absolute()), [str(path.absolute()) for path in weights]


def _card_use(options: Namespace, planned: Plan, rank: int) -> CardUse | None:
    budget = planned.wish.budget.of_rank(rank, planned.limits.split.ranks)
    if budget.card is None:
        return None
    used_bytes = planned.host.peak_bytes if budget.is_one_memory else planned.of_rank(rank).peak_bytes
    planned_bytes, spare_bytes = planned.allocator_bytes(rank), max(0, budget.device_bytes - used_bytes)
    return CardUse(
        budget.card, planned_bytes, planned_bytes + spare_bytes, not options.enforce_eager, rank=rank
    )
