"""Parses the header of one GGUF file: its settings, and where its tensors and its vocabulary lie.

The gguf package makes several arrays for each token, and takes many seconds over a large vocabulary.
This only steps over the vocabulary, and reads it on request.
"""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

MAGIC = b"GGUF"
FLOAT32, STRING, _ARRAY = 6, 8, 9
_VERSIONS = (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))  # struct's letters, by value type
_LENGTH = struct.Struct("<Q")
# Each is many times what any model has. Gemma's header takes 16 MB, and Llama 4 has 440,000 merges.
MOST_HEADER_BYTES = 128 << 20
_MOST_ENTRIES = 1 << 16  # settings, or tensors
_MOST_TOKENS = 1 << 22  # in one of the tokenizer's lists
_MOST_ITEMS = 1 << 23  # in all lists together
_MOST_OTHER_ITEMS = 1 << 16  # in another list, which is read at once
_MOST_NAME_BYTES = 1 << 12
_MOST_AXES = 4


class DamageError(Exception):
    pass


class VersionError(Exception):
    pass


@dataclass(frozen=True)
class TokenList:
    item_type: int
    length: int
    offset: int


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # columns last, as in torch
    type: int
    offset: int  # from the start of the data


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: list[TensorEntry]
    size_bytes: int


def read_header(data: mmap.mmap | bytes) -> Header:
    """Raises EOFError if the data ends within it."""
    reader = Reader(data, len(MAGIC), MOST_HEADER_BYTES)
    if (version := reader.number("I")) not in _VERSIONS:
        raise VersionError("big-endian" if version and not version & 0xFFFF else f"of version {version}")
    tensor_count, setting_count = (reader.count(_MOST_ENTRIES, what) for what in ("tensors", "settings"))
    values: dict[str, Any] = {}
    for _ in range(setting_count):
        if (key := reader.text(_MOST_NAME_BYTES)) in values:
            raise DamageError(f"it has {key!r} twice")
        values[key] = reader.value(skips_lists=key.startswith("tokenizer."))
    return Header(values, [reader.tensor_entry() for _ in range(tensor_count)], reader.offset)


class Reader:
    def __init__(self, data: mmap.mmap | bytes, offset: int, most_bytes: int | None = None) -> None:
        self.data, self.offset, self._most_bytes = data, offset, most_bytes
        self._items = 0

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start = self._advance(count * struct.calcsize(f"<{letter}"))
        return struct.unpack_from(f"<{count}{letter}", self.data, start)

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def count(self, most: int, what: str) -> int:
        count: int = _LENGTH.unpack_from(self.data, self._advance(_LENGTH.size))[0]
        if count > most:
            raise DamageError(f"its header claims {count} {what}, where at most {most} are read")
        return count

    def text(self, most_bytes: int = MOST_HEADER_BYTES // 2) -> str:
        length = self.count(most_bytes, "bytes for one text")
        return self.data[self._advance(length) : self.offset].decode(errors="replace")

    def value(self, skips_lists: bool) -> Any:
        if (type := self.number("I")) == STRING:
            return self.text()
        if type != _ARRAY:
            number = self.number(_letter(type))
            return _as_written(number) if type == FLOAT32 else number
        item_type, most = self.number("I"), _MOST_TOKENS if skips_lists else _MOST_OTHER_ITEMS
        found = TokenList(item_type, self.count(most, "items for one list"), self.offset)
        self._items += found.length * (1 if skips_lists else 8)  # those that are kept cost more
        if self._items > _MOST_ITEMS:
            raise DamageError("its header claims more items in its lists than any model has")
        if not skips_lists:
            return list(self.items(found))
        if found.item_type != STRING:
            self._advance(found.length * struct.calcsize(f"<{_letter(found.item_type)}"))
            return found
        data, offset, length_at = self.data, self.offset, _LENGTH.unpack_from  # this loop is a plan's time
        try:
            for _ in range(found.length):
                offset += 8 + length_at(data, offset)[0]
        except (struct.error, OverflowError):
            offset += 8
        self._advance(offset - self.offset)
        return found

    def items(self, found: TokenList) -> Iterator[Any]:
        if found.item_type == STRING:
            return (self.text() for _ in range(found.length))
        return iter(self.numbers(_letter(found.item_type), found.length))

    def tensor_entry(self) -> TensorEntry:
        name = self.text(_MOST_NAME_BYTES)
        if not 0 < (axes := self.number("I")) <= _MOST_AXES:
            raise DamageError(f"a tensor has {axes} axes")
        return TensorEntry(name, self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q"))

    def _advance(self, size: int) -> int:
        start, self.offset = self.offset, self.offset + size
        if self._most_bytes is not None and self.offset > self._most_bytes:
            raise DamageError(f"its header claims over {self._most_bytes >> 20} MiB, which no model's takes")
        if self.offset > len(self.data):
            raise EOFError
        return start


def _letter(value_type: int) -> str:
    if value_type not in _NUMBERS:
        raise DamageError(f"a setting has the unknown type {value_type}")
    return _NUMBERS[value_type]


def _as_written(number: float) -> float:
    """0.6, which a float32 stores as 0.6000000238."""
    short = float(f"{number:.6g}")
    return short if struct.pack("f", short) == struct.pack("f", number) else number
