"""Copies JSON as it arrives, so that what has been written is always the beginning of valid JSON.

Slips with only one reading are mended: Python's quotes and constants, a trailing comma, a raw line break or
an unknown escape in a string. At any other the copy stops, since a guess could run a tool on wrong input.
"""

import json
import re
from collections.abc import Callable

from xpu_llm.frontend.parsing.cursor import Cursor, Sink, Waits

_BARE_KEY = re.compile(r"[^:,{}<\n]*")
QUOTES = ('"', "'")

_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CODE_UNIT = re.compile(r"\\u([0-9a-fA-F]{4})")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {
    **dict.fromkeys(("true", "True"), "true"),
    **dict.fromkeys(("false", "False"), "false"),
    **dict.fromkeys(("null", "None", "NaN", "Infinity", "-Infinity"), "null"),
}
_CLOSERS = {"{": "}", "[": "]"}

dumps: Callable[[object], str] = json.JSONEncoder(ensure_ascii=False).encode


def escaped(text: str) -> str:
    return dumps(text)[1:-1]


def copy_value(cursor: Cursor, write: Sink, quote: str = "") -> Waits[bool]:
    """Returns whether the value was whole. With `quote`, strings may also stand in that, and keys bare."""
    closers: list[str] = []
    while True:
        yield from cursor.space()
        first = yield from cursor.peek()
        if first in _CLOSERS:
            write(cursor.take())
            closers.append(_CLOSERS[first])
        elif not (yield from _copy_scalar(cursor, write, quote)):
            return False
        is_first = first in _CLOSERS
        while closers:
            yield from cursor.space()
            has_comma = not is_first and (yield from cursor.skip(","))
            yield from cursor.space()
            if (yield from cursor.skip(closers[-1])):
                write(closers.pop())
                is_first = False
            elif has_comma or is_first:
                write(", " if has_comma else "")
                break
            else:
                return False
        if not closers:
            return True
        if closers[-1] == "}" and not (yield from _copy_key(cursor, write, quote)):
            return False


def read_string(cursor: Cursor) -> Waits[str | None]:
    """The decoded string, if a whole one comes next."""
    pieces: list[str] = []
    if (yield from cursor.peek()) in QUOTES and (yield from _decode_string(cursor, pieces.append)):
        return "".join(pieces)
    return None


def as_json(text: str) -> str | None:
    """Valid JSON for a text that is one value and nothing else."""
    cursor = Cursor()
    cursor.feed(text)
    cursor.ended = True
    pieces: list[str] = []

    def copy() -> Waits[None]:
        is_whole = yield from copy_value(cursor, pieces.append)
        yield from cursor.space()
        if not is_whole or (yield from cursor.peek()):
            pieces.clear()

    next(copy(), None)
    return "".join(pieces) or None


def _copy_key(cursor: Cursor, write: Sink, quote: str) -> Waits[bool]:
    if (yield from cursor.peek()) in QUOTES or (quote and (yield from cursor.sees(quote))):
        if not (yield from _copy_scalar(cursor, write, quote)):
            return False
    elif quote and (key := (yield from cursor.run(_BARE_KEY)).strip()) and (yield from cursor.sees(":")):
        write(dumps(key))
    else:
        return False
    yield from cursor.space()
    if has_colon := (yield from cursor.skip(":")):
        write(": ")
    return has_colon


def _copy_scalar(cursor: Cursor, write: Sink, quote: str) -> Waits[bool]:
    if quote and (yield from cursor.skip_tag(quote)):
        write('"')
        if is_whole := (yield from cursor.copy_through(quote, lambda text: write(escaped(text)))):
            write('"')
        return is_whole
    if (yield from cursor.peek()) in QUOTES:
        write('"')
        if is_whole := (yield from _decode_string(cursor, lambda text: write(escaped(text)))):
            write('"')
        return is_whole
    word = yield from cursor.run(_WORD)
    if scalar := word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word):
        write(scalar)
    return bool(scalar)


def _decode_string(cursor: Cursor, sink: Sink) -> Waits[bool]:
    quote = cursor.take()
    while True:
        yield from cursor.copy_run(_UNESCAPED[quote], sink)
        if (yield from cursor.peek()) != "\\":
            return cursor.take() == quote
        sink((yield from _decode_escape(cursor)))


def _decode_escape(cursor: Cursor) -> Waits[str]:
    letter = (yield from cursor.peek(2))[1:]
    if letter in _ESCAPES:
        cursor.take(2)
        return _ESCAPES[letter]
    unit = yield from _peek_code_unit(cursor)
    if unit is None:
        return cursor.take()
    cursor.take(6)
    if not 0xD800 <= unit < 0xE000:
        return chr(unit)
    if unit < 0xDC00 and (low := (yield from _peek_code_unit(cursor))) and 0xDC00 <= low < 0xE000:
        cursor.take(6)
        return chr(0x10000 + (unit - 0xD800 << 10) + low - 0xDC00)
    return "\N{REPLACEMENT CHARACTER}"  # half a pair has no UTF-8


def _peek_code_unit(cursor: Cursor) -> Waits[int | None]:
    if (yield from cursor.sees("\\u")) and (match := _CODE_UNIT.match((yield from cursor.peek(6)))):
        return int(match[1], 16)
    return None
