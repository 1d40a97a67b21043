"""What a reply is made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Call:
    """Opens a call. Its `Arguments` follow before anything else."""

    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of the JSON text of the open call's arguments."""

    text: str


Part = Content | Reasoning | Call | Arguments


def merged(parts: Iterable[Part]) -> list[Part]:
    """Joins neighbouring text parts of one kind."""
    joined: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Call:
            joined += run
        elif text := "".join(part.text for part in run if not isinstance(part, Call)):
            joined.append(kind(text))
    return joined
