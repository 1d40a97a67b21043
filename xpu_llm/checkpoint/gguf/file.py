"""A GGUF model's settings and tensors, from its file or from all the parts of a split one."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xpu_llm.base.config_file import Fields, reject_lfs_pointer
from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file_names import part_names
from xpu_llm.checkpoint.gguf.header import (
    FLOAT32,
    MAGIC,
    STRING,
    DamageError,
    Reader,
    TensorEntry,
    TokenList,
    VersionError,
    read_header,
)
from xpu_llm.checkpoint.gguf.ollama import as_in_llama_cpp
from xpu_llm.quant.gguf.types import OTHER_TYPE_NAMES, TYPES, TensorType

# Of towers for images and sound, and of heads that draft tokens, which some files have beside the text model.
_OTHER_MODELS = ("v.", "mm.", "a.", "model.vision_tower.", "mtp.")


@dataclass(frozen=True, slots=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # columns last, as in torch
    type: TensorType
    path: Path
    offset: int  # in that file

    @property
    def end(self) -> int:
        return self.offset + self.type.row_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class GgufFile:
    path: Path
    settings: Fields
    tensors: dict[str, GgufTensor]
    unreadable: dict[str, str]  # the other tensors, each with the name of its type
    token_lists: dict[str, TokenList]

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
        with _opened(tensor.path) as data:
            return list(Reader(data, tensor.offset).numbers("f", length))

    def token_list(self, key: str, kind: type) -> Iterator[Any]:
        """One of the tokenizer's lists, item by item."""
        if (found := self.token_lists.get(key)) is None:
            raise InputError(f"{self.path} has no {key}. Name the original model with --tokenizer.")
        if kind is not {STRING: str, FLOAT32: float}.get(found.item_type, int):
            raise InputError(f"{self.path}: {key} must be a list of {kind.__name__}.")
        with _opened(self.path) as data:
            yield from Reader(data, found.offset).items(found)


def is_gguf(path: Path) -> bool:
    """By its name or else its first bytes: some tools keep a model under its hash."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == ".gguf":
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def read_gguf(path: Path) -> GgufFile:
    """Under llama.cpp's names, whoever wrote it. Of a split model, `path` is the first part."""
    file = read_part(path)
    if (kind := file.settings.text("general.type", "model")) != "model":
        raise InputError(f"{path} is no model: its general.type is {kind}. Give the model's file.")
    if file.settings.count("split.count", 1, least=0) > 1:
        file = _with_other_parts(file)
    names = [*file.tensors, *file.unreadable]
    values, renamed = as_in_llama_cpp(file.settings.values, names)
    kept = {name: renamed.get(name, name) for name in names if not name.startswith(_OTHER_MODELS)}
    tensors = {kept[name]: tensor for name, tensor in file.tensors.items() if name in kept}
    unreadable = {kept[name]: type for name, type in file.unreadable.items() if name in kept}
    return GgufFile(path, Fields(values, str(path)), tensors, unreadable, file.token_lists)


def read_part(path: Path) -> GgufFile:
    with _opened(path) as data:
        values, entries, size = read_header(data)
        lists = {key: values.pop(key) for key, value in list(values.items()) if isinstance(value, TokenList)}
        alignment = (settings := Fields(values, str(path))).count("general.alignment", 32)
        within = range(size + -size % alignment, len(data))
        return GgufFile(path, settings, *_tensors(path, entries, within, alignment), lists)


def _with_other_parts(first: GgufFile) -> GgufFile:
    count, names = first.settings.count("split.count"), part_names(first.path.name)
    if len(names) != count or names[0] != first.path.name:
        raise InputError(
            f"{first.path} is one of {count} parts (split.count), but not named as the first. "
            f"Give the file whose name ends in -00001-of-{count:05}.gguf, with the others beside it."
        )
    tensors, unreadable = dict[str, GgufTensor](), dict[str, str]()
    for number, path in enumerate(map(first.path.with_name, names)):
        if not path.exists():
            raise InputError(f"{path} is missing: it is part {number + 1} of the model's {count}.")
        part = read_part(path) if number else first
        if any(part.settings.values.get(k) != v for k, v in _split_keys(first, number).items()):
            raise InputError(
                f"{path} is not part {number + 1} of {first.path.name}: its split settings differ."
            )
        if twice := next((name for name in (*tensors, *unreadable) if name in part), None):
            raise InputError(f"{path} has {twice}, as an earlier part does. Download the parts again.")
        tensors, unreadable = tensors | part.tensors, unreadable | part.unreadable
    return replace(first, tensors=tensors, unreadable=unreadable)


def _split_keys(first: GgufFile, number: int) -> dict[str, Any]:
    shared = {key: first.settings.values.get(key) for key in ("split.count", "split.tensors.count")}
    return shared | {"split.no": number}


def _tensors(
    path: Path, entries: list[TensorEntry], data: range, alignment: int
) -> tuple[dict[str, GgufTensor], dict[str, str]]:
    tensors: dict[str, GgufTensor] = {}
    unreadable: dict[str, str] = {}
    end: int | None = data.start  # of the tensor before, if its size is known
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry.offset):
        if name in tensors or name in unreadable:
            raise DamageError(f"it has {name} twice")
        # Tensors follow each other closely, so this also shows a wrong type or shape.
        if end is not None and data.start + offset != end + -end % alignment:
            before = next(reversed(tensors), "the header")
            raise DamageError(f"{name} does not start where {before} ends")
        if (type := TYPES.get(number)) is None:
            unreadable[name], end = OTHER_TYPE_NAMES.get(number, f"number {number}"), None
            continue
        if shape[-1] % type.block_columns:
            raise DamageError(f"{name} has {shape[-1]} columns, which are no whole blocks of {type.name}")
        tensors[name] = GgufTensor(name, shape, type, path, data.start + offset)
        if (end := tensors[name].end) > data.stop:
            raise DamageError(f"{name} ends at byte {end}, and the file has {data.stop}")
    return tensors, unreadable


@contextmanager
def _opened(path: Path) -> Iterator[mmap.mmap]:
    try:
        reject_lfs_pointer(path)
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise InputError(f"{path} is not a GGUF file: it does not start as one. Download it again.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except VersionError as found:
        raise InputError(f"{path} is {found}. Little-endian GGUF of version 2 or 3 is supported.") from None
    except (DamageError, EOFError) as error:
        reason = error if isinstance(error, DamageError) else "its header runs past its end"
        raise InputError(f"{path} is cut off or damaged: {reason}. Download or copy it again.") from None
