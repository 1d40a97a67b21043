"""Loads a BPE tokenizer through transformers in a fraction of the memory that it would take."""

import ctypes
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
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
_REDIRECTING = threading.Lock()


def load_merges_last(load: Callable[[], Any]) -> Any:
    """What `load` gives, in the memory that the plan allows.

    transformers holds several copies of the merges, hundreds of MiB for a large vocabulary. So it gets
    a file with only the first, and the others are put in afterwards.
    """
    with _shortened_tokenizer_file() as originals:
        pretrained = load()
    if not originals:
        return pretrained
    backend = getattr(pretrained, "backend_tokenizer", None)
    if backend is None or len(originals) > 1 or not _has_only_first_merge(backend, originals[0]):
        return load()  # this class does not take the merges as they are
    settings = {name: value for name in _BPE_SETTINGS if (value := getattr(backend.model, name)) is not None}
    # Some classes keep the dictionary that they were built from. No language model's reads it again.
    vars(pretrained).pop("_vocab", None)
    return_freed_memory()
    vocabulary = backend.get_vocab(with_added_tokens=False)
    backend.model = tokenizers.models.BPE()  # frees the old one before the new one is built
    return_freed_memory()
    merges = _Merges(originals[0], vocabulary)
    return_freed_memory()
    backend.model = tokenizers.models.BPE(vocabulary, cast(Sequence[tuple[str, str]], merges), **settings)
    return pretrained


@contextmanager
def _shortened_tokenizer_file() -> Iterator[list[Path]]:
    """Meanwhile transformers finds, on this thread, a copy with one merge. Yields the files so replaced.

    A folder of copies would not do: the model's name has a say in which class transformers logits requests.
    """
    from transformers.utils import hub

    originals: list[Path] = []
    copies: dict[str, str] = {}
    thread = threading.current_thread()

    def shortened(file: str) -> str:
        if file not in copies and Path(file).name == "tokenizer.json":
            copy = Path(folder, f"{len(copies)}.json")
            with suppress(msgspec.DecodeError, KeyError, StopIteration):  # damaged, or without merges
                _write_with_first_merge(Path(file), copy)
                originals.append(Path(file))
                copies[file] = str(copy)
        return copies.get(file, file)

    def find_shortened(*arguments: Any, **options: Any) -> list[str] | None:
        files = find(*arguments, **options)
        return list(map(shortened, files)) if files and threading.current_thread() is thread else files

    with _REDIRECTING, TemporaryDirectory() as folder:
        find, hub.cached_files = hub.cached_files, find_shortened
        try:
            yield originals
        finally:
            hub.cached_files = find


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
