"""Tells whether a model's file is still the one that a run began with."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xpu_llm.base.errors import InputError

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class Stamp:
    # These two are the same for a copy on another machine.
    size: int
    sample: int  # a checksum of places all over the file
    # A program can set the first time, but not the second.
    modified_ns: int
    changed_ns: int

    def may_be_copy_of(self, other: "Stamp") -> bool:
        return (self.size, self.sample) == (other.size, other.sample)


def stamp_of(path: str | Path) -> Stamp:
    try:
        with open(path, "rb", buffering=0) as file:
            status, sample = os.fstat(file.fileno()), 0
            for offset in range(0, status.st_size, max(_SAMPLE_BYTES, status.st_size // _SAMPLES)):
                sample = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), sample)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    return Stamp(status.st_size, sample, status.st_mtime_ns, status.st_ctime_ns)


def stamps_of(paths: Iterable[str | Path]) -> dict[str, Stamp]:
    return {str(path): stamp_of(path) for path in paths}


def changed(path: str | Path) -> InputError:
    return InputError(
        f"{path} was replaced or changed while the model was in use, and two models must not be mixed. "
        "Put it back, or start again to use the new file."
    )


def check_unchanged(stamps: Mapping[str, Stamp]) -> None:
    for path, stamp in stamps.items():
        if stamp_of(path) != stamp:
            raise changed(path)


@contextmanager
def unchanged(stamps: Mapping[str, Stamp]) -> Iterator[None]:
    """Around reading those files. A change also explains whatever else went wrong meanwhile."""
    check_unchanged(stamps)
    try:
        yield
    except Exception:
        check_unchanged(stamps)
        raise
    check_unchanged(stamps)
