"""JSON as bytes: at once, or a piece at a time for a reply that would be too large as objects."""

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec

_BATCH_ITEMS = 1024


@dataclass(frozen=True)
class Batches:
    """Stands for one list of all their items."""

    lists: Iterable[Sequence[object]]


def in_batches(items: Sequence[int]) -> Iterator[list[int]]:
    return (list(items[start : start + _BATCH_ITEMS]) for start in range(0, len(items), _BATCH_ITEMS))


def json_bytes(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # it quotes a request, and JSON can carry surrogates that UTF-8 cannot
        return json.dumps(value, default=lambda raw: json.loads(bytes(raw))).encode()


def json_pieces(value: object, size: int) -> Iterator[bytes]:
    """All but the last have at least `size` bytes. In dicts, `Batches` and generators stand for lists."""
    piece = bytearray()
    for fragment in _fragments(value):
        piece += fragment
        if len(piece) >= size:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)


def _fragments(value: object) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * (index > 0) + json_bytes(key) + b":"
            yield from _fragments(item)
        yield b"}"
    elif isinstance(value, Batches):
        yield b"["
        for index, batch in enumerate(filter(None, value.lists)):
            yield b"," * (index > 0) + json_bytes(batch)[1:-1]
        yield b"]"
    elif isinstance(value, Generator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * (index > 0)
            yield from _fragments(item)
        yield b"]"
    else:
        yield json_bytes(value)
