"""Bisection over whole numbers."""

from bisect import bisect_left
from collections.abc import Callable


def largest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The largest value from `low` to `high` for which `holds` is true; `low` if there is none."""
    if holds(high):
        return high
    return low + bisect_left(range(low + 1, high), True, key=lambda value: not holds(value))
