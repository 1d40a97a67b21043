"""Loads a BPE tokenizer through transformers in a fraction of the memory that it would take."""

import ctypes
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import msgspec
import tokenizers

_BPE_SETTINGS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)
_JSON_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
# A merge is ["a", "b"], or in older files "a b". Anything else matches too, so that it fails to load.
_MERGE = re.compile(rb"\[\s*%b\s*,\s*%b\s*\]|%b|[^\s,\]]" % (_JSON_STRING, _JSON_STRING, _JSON_STRING))
_RawFields = dict[str, msgspec.Raw]


def load_merges_last(load: Callable[[], Any], whole: Path, read: Path) -> Any:
    """What `load` gives if the file that it reads is a copy of `whole`, in the memory that the plan allows.

    transformers holds several copies of the merges, hundreds of MiB for a large vocabulary. So it gets
    a file with only the first, and the others are put in afterwards.
    """
    backend = None
    with suppress(msgspec.DecodeError, KeyError, StopIteration):  # it has no merges
        _write_with_first_merge(whole, read)
        backend = getattr(pretrained := load(), "backend_tokenizer", None)
    if backend is None or not _has_only_first_merge(backend, whole):  # some classes change the merges
        shutil.copyfile(whole, read)
        return load()
    settings = {name: value for name in _BPE_SETTINGS if (value := getattr(backend.model, name)) is not None}
    # Some classes keep the dictionary that they were built from. No language model's reads it again.
    vars(pretrained).pop("_vocab", None)
    return_freed_memory()
    vocabulary = backend.get_vocab(with_added_tokens=False)
    backend.model = tokenizers.models.BPE()  # frees the old one before the new one is built
    return_freed_memory()
    merges = _Merges(whole, vocabulary)
    return_freed_memory()
    backend.model = tokenizers.models.BPE(vocabulary, cast(Sequence[tuple[str, str]], merges), **settings)
    return pretrained


def _write_with_first_merge(path: Path, copy: Path) -> None:
    fields = msgspec.json.decode(path.read_bytes(), type=_RawFields)
    model = msgspec.json.decode(fields["model"], type=_RawFields)
    first = next(_MERGE.finditer(model["merges"], 1))[0]
    copy.write_bytes(msgspec.json.encode(fields | {"model": model | {"merges": [msgspec.Raw(first)]}}))


def _has_only_first_merge(backend: tokenizers.Tokenizer, path: Path) -> bool:
    model = msgspec.json.decode(backend.model.__getstate__(), type=_RawFields)
    return "merges" in model and list(_pairs(model["merges"])) == [next(_pairs(_raw_merges(path)))]


class _Merges:
    """A sequence of pairs in 16 bytes each: it has no tuples, and shares the vocabulary's strings."""

    def __init__(self, path: Path, vocabulary: dict[str, int]) -> None:
        shared = {text: text for text in vocabulary}
        self._halves = [
            shared.get(half, half) for left, right in _pairs(_raw_merges(path)) for half in (left, right)
        ]

    def __len__(self) -> int:
        return len(self._halves) // 2

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self._halves[2 * index], self._halves[2 * index + 1]


def _raw_merges(path: Path) -> msgspec.Raw:
    model = msgspec.json.decode(path.read_bytes(), type=_RawFields)["model"]
    return msgspec.json.decode(model, type=_RawFields)["merges"]


def _pairs(merges: msgspec.Raw) -> Iterator[list[str]]:
    for match in _MERGE.finditer(merges, 1):  # past the list's own bracket
        merge = msgspec.json.decode(match[0])
        yield merge.split(" ") if isinstance(merge, str) else merge


def return_freed_memory() -> None:
    """glibc keeps it otherwise, where Python's own allocator cannot use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
