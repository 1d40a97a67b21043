"""Arithmetic on sizes, and their written form."""

import re
from collections.abc import Iterator

MIB = 1 << 20
GIB = 1 << 30

LOAD_SLICE_ELEMENTS = 1 << 18  # few enough to stay in the processor's cache
ROTATED_SLICE_ELEMENTS = 1 << 20  # each thread rounds 16 rows at a time, and needs no temporaries
DIRECTIONS = 64  # of a matrix's inputs, in which rounding to a rotated format avoids errors
DTYPE_BYTES = {
    "uint8": 1,
    "int32": 4,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int16": 2,
    "int8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def parse_bytes(text: str) -> int:
    """Reads 6GiB, 6G (both binary), 6GB (decimal) or a plain count of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 6GiB or 512MiB")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def format_bytes(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB else f"{ceil_div(count, 1024)} KiB"


def strips(rows: range, columns: int, elements: int = LOAD_SLICE_ELEMENTS) -> Iterator[slice]:
    """Matrices are read, converted and packed a few rows at a time."""
    step = max(1, elements // columns)
    return (slice(first, min(first + step, rows.stop)) for first in rows[::step])
