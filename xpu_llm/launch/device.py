"""From --device and --backend to a card, or to the CPU."""

import sys
from argparse import Namespace
from dataclasses import replace

from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.base.errors import InputError
from xpu_llm.platforms.present_gpus import usable_cards
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.backends import BackendTraits, backend_traits
from xpu_llm.spec.devices import GPU_KINDS, Card, catalogue, find_card


def chosen_cards(options: Namespace, count: int) -> tuple[list[Card], bool]:
    """Each rank's card if there are any, and whether the run is on this machine."""
    name, is_here = (options.device or "auto").lower(), False
    if name == "auto" and options.backend is not None:
        name = options.backend if options.backend in GPU_KINDS else "cpu"
    if options.card_memory and name in ("auto", *GPU_KINDS):
        cards = [Card("the described card", "xpu" if name == "auto" else name, options.card_memory)] * count
    elif name in ("auto", "cpu"):
        if options.card_memory or options.card_bandwidth:
            raise InputError(
                "--card-memory and --card-bandwidth describe a card. On the CPU, use --memory-limit."
            )
        return _automatic_cards(count) if name == "auto" else [], True
    elif is_here := name in GPU_KINDS:
        cards = _named_cards(name, count)
    else:
        cards = [find_card(options.device)] * count
    return [_amended(card, options) for card in cards], is_here


def _amended(card: Card, options: Namespace) -> Card:
    speed = options.card_bandwidth * 1e9 if options.card_bandwidth else card.bytes_per_second
    return replace(card, memory_bytes=options.card_memory or card.memory_bytes, bytes_per_second=speed)


def backend_name(options: Namespace, card: Card | None) -> str:
    """On a card, `triton` is the card's own backend, which runs those kernels."""
    if card is not None and options.backend in (None, "triton"):
        return card.kind
    return str(options.backend or "cpu")


def chosen_traits(options: Namespace, card: Card | None) -> BackendTraits:
    name = backend_name(options, card)
    traits = GPU if card is not None and name == card.kind else backend_traits(name)
    if traits.on_gpu != (card is not None) or (card is not None and name in GPU_KINDS and name != card.kind):
        raise InputError(f"--backend {name} does not run on --device {options.device}.")
    return traits


def _named_cards(kind: str, count: int) -> list[Card]:
    from xpu_llm.platforms.hardware import obstacles  # slow to import

    if len(cards := usable_cards(kind)) >= count:
        return cards[:count]
    example = next(key for key, card in catalogue().items() if card.kind == kind)
    lines = [
        f"torch sees {len(cards)} {kind} devices here, and the run needs {count}.",
        *([] if cards else obstacles(kind)),
    ]
    raise InputError(
        "\n".join([*lines, f"To plan for a card that is not present: xpu-llm plan --device {example}."])
    )


def _automatic_cards(count: int) -> list[Card]:
    from xpu_llm.platforms.hardware import may_have_gpu, obstacles, pci_gpus

    if not may_have_gpu():  # asking torch takes seconds
        return []
    cards, kind = [], torch_build()
    if kind in GPU_KINDS:
        try:
            cards = usable_cards(kind)
        except InputError as error:
            print(error, file=sys.stderr)
    if len(cards) >= count:
        return cards[:count]
    if cards:
        print(
            f"Using the CPU, since torch sees {len(cards)} of the {count} cards that the run needs.",
            file=sys.stderr,
        )
    for gpu in {gpu.kind: gpu for gpu in pci_gpus() if not (gpu.integrated or cards)}.values():
        print(
            f"Using the CPU, since torch cannot use the {gpu.name}.",
            *obstacles(gpu.kind),
            sep="\n",
            file=sys.stderr,
        )
    return []
