"""Asks torch, in another process, for the cards in this machine."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.spec.devices import Card, catalogue, catalogue_twin

VISIBILITY_VARIABLES = {"xpu": "ZE_AFFINITY_MASK", "cuda": "CUDA_VISIBLE_DEVICES"}
_PROBE_SECONDS = 120
# Some Intel drivers give a card no name but its PCI id.
_INTEL_IDS = {
    0x56A0: "arc-a770-16gb",
    0xE20C: "arc-b570",
    0xE20B: "arc-b580",
    0xE212: "arc-pro-b50",
    0xE211: "arc-pro-b60",
    0xE223: "arc-pro-b70",
    0x0BDA: "max-1100",
}


def visible_cards(kind: str, environment: Mapping[str, str] | None = None) -> list[Card]:
    """In torch's order."""
    command = [sys.executable, "-P", "-m", "xpu_llm.platforms.probe", kind]
    try:
        probe = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
            env={**os.environ, **(environment or {})},
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"The {kind} driver did not answer within {_PROBE_SECONDS} seconds.") from None
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        raise InputError(f"Asking torch for its {kind} devices failed: {cause}")
    return [reported_card(kind, found) for found in json.loads(probe.stdout.splitlines()[-1])]


def usable_cards(kind: str) -> list[Card]:
    """An integrated GPU counts only if there is no other."""
    cards = visible_cards(kind)
    return [card for card in cards if not card.integrated] or cards


def tightest(cards: Sequence[Card]) -> Card:
    """The one with the least room."""
    return min(cards, key=lambda card: card.memory_bytes if card.free_bytes is None else card.free_bytes)


def isolating_environment(card: Card) -> dict[str, str]:
    """Shows a process this card alone, within the user's own mask.

    With two Arc cards visible, each GiB on one takes a GiB of the host too (intel/compute-runtime#986).
    """
    variable = VISIBILITY_VARIABLES[card.kind]
    mask = [entry.strip() for entry in os.environ.get(variable, "").split(",") if entry.strip()]
    if len(mask) == 1:
        return {variable: mask[0]}
    entries = mask or [str(index) for index in range(card.index + 3)]
    if card.kind == "cuda":
        return {variable: entries[card.index]}
    # torch may leave out an integrated GPU that the driver counts, so the numbers need not agree.
    for entry in dict.fromkeys([*entries[card.index :], *entries]):
        if [(c.name, c.uuid) for c in visible_cards(card.kind, {variable: entry})] == [
            (card.name, card.uuid)
        ]:
            return {variable: entry}
    raise InputError(f"No value of {variable} shows the {card.name} alone. Set one that does.")


def reported_card(kind: str, found: dict[str, Any]) -> Card:
    """From what backends/probe.py describes."""
    device_id = found.pop("device_id")
    card = Card(kind=kind, **found)
    twin = (
        catalogue()[_INTEL_IDS[device_id]]
        if kind == "xpu" and device_id in _INTEL_IDS
        else catalogue_twin(card.name)
    )
    if twin is not None:
        return replace(
            card, bytes_per_second=twin.bytes_per_second, max_allocation_bytes=twin.max_allocation_bytes
        )
    if re.search(r"Arc.* A\d", card.name):  # the whole A-series caps an allocation
        return replace(card, max_allocation_bytes=catalogue()["arc-a770-16gb"].max_allocation_bytes)
    return card
