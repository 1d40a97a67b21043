"""What a reply is made of."""

from collections.abc import Iterable
from itertools import groupby

import msgspec


class _Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Tagged, so that those which wait for their client can be held as bytes."""


class Content(_Part, frozen=True, tag=0):
    text: str


class Reasoning(_Part, frozen=True, tag=1):
    text: str


class Call(_Part, frozen=True, tag=2):
    """Opens a call. Its `Arguments` follow before anything else."""

    name: str


class Arguments(_Part, frozen=True, tag=3):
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
