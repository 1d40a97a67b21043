"""Finds out whether a checkpoint whose config ties the head to the embedding stores another head.

transformers then uses that head. The plan must know it, so this reads without torch, and from the hub
without downloading.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from xpu_llm.base.sizes import MIB
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.spec.modules import EMBEDDINGS, HEAD, PREFIXES

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100 * MIB  # as in the safetensors library
_SAMPLE_BYTES = 64 << 10
_HEADS = {prefix.head + HEAD for prefix in PREFIXES}
_EMBEDDINGS = {prefix.body + name for prefix in PREFIXES for name in EMBEDDINGS}


class Head(Enum):
    TIED = auto()
    SEPARATE = auto()
    PROBABLY_TIED = auto()  # as far as can be told before the weights are downloaded


@dataclass(frozen=True)
class _Tensor:
    filename: str
    start: int
    size: int
    kind: tuple[str, tuple[int, ...]]  # its type and shape


def stored_head(source: ModelSource) -> Head:
    names = source.weight_names()
    is_here = all(map(source.is_here, names))
    tensors = {name: tensor for filename in names for name, tensor in _header(source, filename).items()}
    head, embedding = (
        {name.removeprefix(_module(name)): t for name, t in tensors.items() if _module(name) in modules}
        for modules in (_HEADS, _EMBEDDINGS)
    )
    head.pop(".bias", None)
    if not (head and embedding):
        return Head.TIED
    if {key: t.kind for key, t in head.items()} != {key: t.kind for key, t in embedding.items()}:
        return Head.SEPARATE
    if not all(_is_same(source, head[key], embedding[key], is_here) for key in head):
        return Head.SEPARATE
    return Head.TIED if is_here else Head.PROBABLY_TIED


def _module(name: str) -> str:
    """A quantized one has several tensors, some with further dots in their names."""
    return name.partition(".weight")[0] if ".weight" in name else name.rpartition(".")[0]


def read_header(source: ModelSource, filename: str) -> tuple[dict[str, Any], int]:
    """With the place where the data starts. Empty for a damaged file, which the loader names."""
    length = int.from_bytes(source.read(filename, 0, _LENGTH_BYTES) or b"", "little")
    if not 0 < length <= _MOST_HEADER_BYTES:
        return {}, 0
    data = _LENGTH_BYTES + length
    try:
        return dict(json.loads((source.read(filename, 0, data) or b"")[_LENGTH_BYTES:])), data
    except (ValueError, TypeError, RecursionError):
        return {}, 0


def _header(source: ModelSource, filename: str) -> dict[str, _Tensor]:
    entries, data = read_header(source, filename)
    try:
        return {
            name: _Tensor(filename, data + start, end - start, (entry["dtype"], tuple(entry["shape"])))
            for name, entry in entries.items()
            if _module(name) in _HEADS | _EMBEDDINGS
            for start, end in [map(int, entry["data_offsets"])]
            if start >= 0
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}


def _is_same(source: ModelSource, one: _Tensor, other: _Tensor, is_here: bool) -> bool:
    for offset, count in _pieces(one.size, is_here):
        first, second = (source.read(t.filename, t.start + offset, count) for t in (one, other))
        if first is None or second is None or not (first or second):
            break
        if first != second:
            return False
    return True


def _pieces(size: int, are_all: bool) -> Iterator[tuple[int, int]]:
    if are_all:
        return ((offset, min(MIB, size - offset)) for offset in range(0, size, MIB))
    count = min(_SAMPLE_BYTES, size)  # added tokens, which a fine-tune trains first, are at the end
    return ((offset, count) for offset in sorted({0, size - count}) if count)
