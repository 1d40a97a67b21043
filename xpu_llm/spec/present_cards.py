"""Asks the cards in this machine how much memory they have free."""

import json
import re
import subprocess
import sys
from dataclasses import replace

from xpu_llm.spec.devices import Card, catalogue, catalogue_twin
from xpu_llm.spec.errors import InputError

_PROBE_SECONDS = 120


def present_card(kind: str, count: int) -> Card:
    """Of the first `count` cards the one with the least room, since the fullest rank may land on it."""
    command = [sys.executable, "-P", "-m", "xpu_llm.backends.probe", kind]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"The {kind} driver did not answer within {_PROBE_SECONDS} seconds.") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        raise InputError(f"Asking torch for its {kind} devices failed: {cause}")
    cards = [Card(kind=kind, **found) for found in json.loads(probe.stdout.splitlines()[-1])]
    cards = [card for card in cards if not card.integrated] or cards
    if len(cards) < count:
        example = next(key for key, card in catalogue().items() if card.kind == kind)
        raise InputError(
            f"torch sees {len(cards)} {kind} devices here, and the run needs {count}. "
            f"To plan for a card that is not present, name it, as in --device {example}."
        )
    card = min(
        cards[:count], key=lambda card: card.memory_bytes if card.free_bytes is None else card.free_bytes
    )
    twin = catalogue_twin(card.name)
    if twin is None and re.search(r"Arc.* A\d", card.name):  # the whole A-series caps an allocation
        return replace(card, max_allocation_bytes=catalogue()["arc-a770-16gb"].max_allocation_bytes)
    if twin is None:
        return card
    return replace(
        card, bytes_per_second=twin.bytes_per_second, max_allocation_bytes=twin.max_allocation_bytes
    )
