"""Reads a GGUF file's header: its settings, and where its tensors and its vocabulary lie.

The gguf package makes several arrays for each token, and takes many seconds over a large vocabulary.
This only steps over the vocabulary, and reads it on request.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields, reject_lfs_pointer
from xpu_llm.base.errors import InputError
from xpu_llm.quant.gguf.types import OTHER_TYPE_NAMES, TYPES, TensorType

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))  # struct's letters, by value type
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # columns last, as in torch
    type: TensorType
    offset: int  # in the file

    @property
    def end(self) -> int:
        return self.offset + self.type.row_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class _List:
    item_type: int
    length: int
    offset: int


@dataclass(frozen=True)
class GgufFile:
    path: Path
    settings: Fields
    tensors: dict[str, GgufTensor]
    unreadable: dict[str, str]  # the other tensors, each with the name of its type
    token_lists: dict[str, _List]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.unreadable

    def tensor(self, name: str) -> GgufTensor:
        if name in self.unreadable:
            raise InputError(
                f"{name} in {self.path} has the type {self.unreadable[name]}, which is not supported. "
                f"Supported: {', '.join(type.name for type in TYPES.values())}. "
                "Take another file of this model, such as its Q4_K_M or Q8_0."
            )
        if name not in self.tensors:
            raise InputError(f"{self.path} lacks the tensor {name}, which its settings imply.")
        return self.tensors[name]

    def floats(self, name: str, length: int) -> list[float]:
        tensor = self.tensor(name)
        if (tensor.type.name, tensor.shape) != ("F32", (length,)):
            raise InputError(
                f"{name} in {self.path} is {tensor.type.name} {list(tensor.shape)}, "
                f"but the settings imply F32 [{length}]."
            )
        with _opened(self.path, tensor.offset) as reader:
            return list(reader.numbers("f", length))

    def token_list(self, key: str, kind: type) -> Iterator[Any]:
        """One of the tokenizer's lists, item by item."""
        if (found := self.token_lists.get(key)) is None:
            raise InputError(f"{self.path} has no {key}. Name the original model with --tokenizer.")
        if kind is not {_STRING: str, _FLOAT32: float}.get(found.item_type, int):
            raise InputError(f"{self.path}: {key} must be a list of {kind.__name__}.")
        with _opened(self.path, found.offset) as reader:
            yield from reader.items(found)


def is_gguf(path: Path) -> bool:
    """By its name or else its first bytes: some tools keep a model under its hash."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_gguf(path: Path) -> GgufFile:
    with _opened(path, len(_MAGIC)) as reader:
        if (version := reader.number("I")) not in _VERSIONS:
            found = "big-endian" if version and not version & 0xFFFF else f"of version {version}"
            raise InputError(f"{path} is {found}. Little-endian GGUF of version 2 or 3 is supported.")
        tensor_count, setting_count = reader.numbers("Q", 2)
        values: dict[str, Any] = {}
        for _ in range(setting_count):
            if (key := reader.text()) in values:
                raise _DamageError(f"it has {key} twice")
            values[key] = reader.value(skips_lists=key.startswith("tokenizer."))
        lists = {key: values.pop(key) for key, value in list(values.items()) if isinstance(value, _List)}
        settings = Fields(values, str(path))
        _reject_other_kinds(settings)
        entries = [reader.tensor_entry() for _ in range(tensor_count)]
        alignment = settings.count("general.alignment", 32)
        data = range(reader.offset + -reader.offset % alignment, len(reader.data))
        return GgufFile(path, settings, *_tensors(entries, data, alignment), lists)


def _reject_other_kinds(settings: Fields) -> None:
    if (count := settings.count("split.count", 1, least=0)) > 1:
        raise InputError(
            f"{settings.origin} is one of {count} files (split.count). "
            "Join them with `llama-gguf-split --merge`."
        )
    if (kind := settings.text("general.type", "model")) != "model":
        raise InputError(f"{settings.origin} is no model: its general.type is {kind}. Give the model's file.")


class _DamageError(Exception):
    pass


_Entry = tuple[str, tuple[int, ...], int, int]  # a tensor's name, shape, type and offset


def _tensors(
    entries: list[_Entry], data: range, alignment: int
) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    tensors: dict[str, GgufTensor] = {}
    unreadable: dict[str, str] = {}
    end: int | None = data.start  # of the tensor before, if its size is known
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[-1]):
        if name in tensors or name in unreadable:
            raise _DamageError(f"it has {name} twice")
        # Tensors follow each other closely, so this also shows a wrong type or shape.
        if end is not None and data.start + offset != end + -end % alignment:
            before = next(reversed(tensors), "the header")
            raise _DamageError(f"{name} does not start where {before} ends")
        if (type := TYPES.get(number)) is None:
            unreadable[name], end = OTHER_TYPE_NAMES.get(number, f"number {number}"), None
            continue
        if shape[-1] % type.block_columns:
            raise _DamageError(f"{name} has {shape[-1]} columns, which are no whole blocks of {type.name}")
        tensors[name] = GgufTensor(name, shape, type, data.start + offset)
        if (end := tensors[name].end) > data.stop:
            raise _DamageError(f"{name} ends at byte {end}, and the file has {data.stop}")
    return tensors, unreadable


class _Reader:
    def __init__(self, data: mmap.mmap, offset: int) -> None:
        self.data, self.offset = data, offset

    def numbers(self, letter: str, count: int) -> tuple[Any, ...]:
        start = self._advance(count * struct.calcsize(f"<{letter}"))
        return struct.unpack_from(f"<{count}{letter}", self.data, start)

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def text(self) -> str:
        (length,) = _LENGTH.unpack_from(self.data, self._advance(_LENGTH.size))
        return self.data[self._advance(length) : self.offset].decode(errors="replace")

    def value(self, skips_lists: bool) -> Any:
        if (type := self.number("I")) == _STRING:
            return self.text()
        if type != _ARRAY:
            number = self.number(_letter(type))
            return _as_written(number) if type == _FLOAT32 else number
        found = _List(self.number("I"), self.number("Q"), self.offset)
        if not skips_lists:
            return list(self.items(found))
        if found.item_type != _STRING:
            self._advance(found.length * struct.calcsize(f"<{_letter(found.item_type)}"))
            return found
        data, offset, length_at = self.data, self.offset, _LENGTH.unpack_from  # this loop is a plan's time
        for _ in range(found.length):
            offset += 8 + length_at(data, offset)[0]
        self._advance(offset - self.offset)
        return found

    def items(self, found: _List) -> Iterator[Any]:
        if found.item_type == _STRING:
            return (self.text() for _ in range(found.length))
        return iter(self.numbers(_letter(found.item_type), found.length))

    def tensor_entry(self) -> _Entry:
        name = self.text()
        if not 0 < (axes := self.number("I")) <= _MOST_AXES:
            raise _DamageError(f"a tensor has {axes} axes")
        return name, self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q")

    def _advance(self, size: int) -> int:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise EOFError
        return start


def _letter(value_type: int) -> str:
    if value_type not in _NUMBERS:
        raise _DamageError(f"a setting has the unknown type {value_type}")
    return _NUMBERS[value_type]


def _as_written(number: float) -> float:
    """0.6, which a float32 stores as 0.6000000238."""
    short = float(f"{number:.6g}")
    return short if struct.pack("f", short) == struct.pack("f", number) else number


@contextmanager
def _opened(path: Path, offset: int) -> Iterator[_Reader]:
    try:
        reject_lfs_pointer(path)
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InputError(f"{path} is not a GGUF file: it does not start as one. Download it again.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield _Reader(data, offset)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (_DamageError, EOFError, OverflowError, struct.error) as error:
        reason = error if isinstance(error, _DamageError) else "its header runs past its end"
        raise InputError(f"{path} is cut off or damaged: {reason}. Download or copy it again.") from None
