"""Keeps the files that are made from models' weights within one size, together with other processes.

No lock is shared. A writer first gives its file its full size and then looks at the folder, so of two
writers the later one sees both.
"""

import fcntl
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from xpu_llm.base.cache_file import PARTIAL_SUFFIX, CacheFile, cache_folder, digest

_MOST_OF_FREE_DISK = 1 / 4
# Only these are ever deleted. The shorter names are those of earlier releases.
_NAME = re.compile(
    r"(?:inputs|weights)-(?P<source>[0-9a-f]{16})(?:-(?P<version>[0-9a-f]{16})-[0-9a-f]{16}|-[0-9]+)?"
    f"(?:{re.escape(PARTIAL_SUFFIX)})?"
)


class _Found(NamedTuple):
    used_ns: int
    size: int
    path: Path


class WeightsCache:
    """As one load of one source uses it."""

    def __init__(self, most_bytes: int, source: str, version: object) -> None:
        """The source's files of any other `version` are outdated."""
        self._most_bytes, self._source, self._version = most_bytes, digest(source), digest(version)
        self._own: list[Path] = []  # in use by this load

    def open(self, kind: Literal["inputs", "weights"], variant: object, stamps: object = None) -> CacheFile:
        """A source's variants have a file each. That of other `stamps` is replaced."""
        name = f"{kind}-{self._source}-{self._version}-{digest(variant)}"
        file = CacheFile(name, digest(name, stamps))
        if not self._most_bytes:
            file.close()
        elif file.is_open:
            with suppress(OSError):
                os.utime(file.path)  # many systems do not keep the time of reading
            with suppress(OSError):
                if not self._make_room(file.path):  # it was written under a larger size
                    file.discard()
        self._own.append(file.path)
        return file

    def begin(self, file: CacheFile, size: int, ranks: int = 1) -> bool:
        """Whether it may be written. Each of `ranks` has such a file, and all must fit."""
        file.discard()
        if not self._most_bytes:
            return False
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._make_room()
            free_bytes = shutil.disk_usage(cache_folder()).free
            if size * ranks <= min(self._most_bytes, _MOST_OF_FREE_DISK * free_bytes):
                file.begin(size)
                file.path.unlink(missing_ok=True)  # one that could not be used
                if self._make_room():
                    return True
        file.discard()
        return False

    def mark_used(self) -> None:
        """The first that was opened goes last, since the later ones are of no use without it."""
        for path in reversed(self._own if self._most_bytes else []):
            with suppress(OSError):
                os.utime(path)

    def _make_room(self, *kept: Path) -> bool:
        """Whether all is within the size then. If that cannot be, no usable file is deleted."""
        found = sorted(self._swept())
        excess = sum(one.size for one in found) - self._most_bytes
        spare = [one for one in found if not one.path.suffix and one.path not in (*self._own, *kept)]
        if excess > sum(one.size for one in spare):
            return False
        for one in spare:
            if excess > 0:
                one.path.unlink(missing_ok=True)
                excess -= one.size
        return True

    def _swept(self) -> list[_Found]:
        """The files that are left once the outdated and the abandoned ones are deleted."""
        found = []
        for entry in list(os.scandir(cache_folder())):
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False):
                with suppress(OSError):
                    if entry.name.endswith(PARTIAL_SUFFIX):
                        _delete_unless_locked(entry.path)
                    elif match["source"] == self._source and match["version"] != self._version:
                        os.unlink(entry.path)
                with suppress(FileNotFoundError):
                    status = os.stat(entry.path)
                    found.append(_Found(status.st_mtime_ns, status.st_size, Path(entry.path)))
        return found


def _delete_unless_locked(path: str) -> None:
    with open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)
