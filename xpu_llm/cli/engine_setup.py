"""From a plan to what an engine process is told."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xpu_llm.cli.device import backend_name
from xpu_llm.engine.messages import Setup
from xpu_llm.memory import report
from xpu_llm.memory.plan import Plan
from xpu_llm.memory.replanning import plan_restart
from xpu_llm.spec.devices import CardUse
from xpu_llm.spec.errors import RefusedError, UserError
from xpu_llm.spec.host import available_memory_bytes
from xpu_llm.spec.present_cards import isolating_environment, visible_cards

_log = logging.getLogger(__name__)


def first_setup(options: Namespace, planned: Plan, config: Path, weights: Sequence[Path] | None) -> Setup:
    card = planned.wish.budget.card
    return Setup(
        config_path=str(config),
        weight_paths=None if weights is None else list(map(str, weights)),
        backend=backend_name(options, card),
        precision=planned.precision,
        limits=planned.limits,
        reuse_prefixes=options.enable_prefix_caching,
        overlap=options.async_scheduling,
        card_use=_card_use(options, planned),
        environment={**planned.wish.traits.environment, **(isolating_environment(card) if card else {})},
    )


def restart_setup(options: Namespace, setup: Setup, first: Plan, name: str) -> Setup:
    if (card := first.wish.budget.card) is not None:
        if not (cards := visible_cards(card.kind, setup.environment)):
            raise UserError(f"The device was lost: torch no longer sees the {card.name}.")
        card = cards[0]
    planned = plan_restart(first, available_memory_bytes(), card)
    if not (planned.fits or options.allow_overcommit):
        raise RefusedError(f"Out of memory: too little is free now. {report.verdict(planned, name)}")
    if planned.limits != first.limits:
        lines = report.verdict(planned, name), report.capacity(planned)
        _log.warning("Less memory is free now, so the run is planned again. %s %s", *lines)
    return replace(setup, limits=planned.limits, card_use=_card_use(options, planned))


def _card_use(options: Namespace, planned: Plan) -> CardUse | None:
    if (card := planned.wish.budget.card) is None:
        return None
    spare_bytes = max(0, planned.wish.budget.device_bytes - planned.device.peak_bytes)
    return CardUse(
        card, planned.allocator_bytes, planned.allocator_bytes + spare_bytes, not options.enforce_eager
    )
