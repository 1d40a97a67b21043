"""Matrices are read, converted and packed a few rows at a time."""

from collections.abc import Iterator

LOAD_SLICE_ELEMENTS = 1 << 18  # few enough to stay in the processor's cache


def strips(rows: range, columns: int) -> Iterator[slice]:
    step = max(1, LOAD_SLICE_ELEMENTS // columns)
    return (slice(first, min(first + step, rows.stop)) for first in rows[::step])
