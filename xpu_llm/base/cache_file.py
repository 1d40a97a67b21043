"""Files in the user's cache folder. Each may be deleted or damaged at any time, which costs only time."""

import fcntl
import hashlib
import os
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

_HEADER = struct.Struct("<II")  # of a record: its size and its checksum


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "xpu-llm"


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class CacheFile:
    """Records of bytes, by number. It has those of one `identity`, which replace any others of that name."""

    def __init__(self, name: str, identity: str) -> None:
        self._path, self._identity = cache_folder() / name, identity.encode()
        self._partial = self._path.with_suffix(".partial")  # one name, so that kills leave at most one
        self._file: IO[bytes] | None = None
        self._records: list[tuple[int, int, int]] = []  # where each begins, its size and its checksum
        with suppress(OSError):
            self._file = self._path.open("rb", buffering=0)
            while len(header := self._file.read(_HEADER.size)) == _HEADER.size:
                size, checksum = _HEADER.unpack(header)
                if not size:  # zeros, as a crash of the system may leave
                    break
                self._records.append((self._file.tell(), size, checksum))
                self._file.seek(size, os.SEEK_CUR)
        is_plausible = self._records and self._records[0][1] == len(self._identity)
        if not (is_plausible and self.read(-1) == bytearray(self._identity)):
            self.close()

    def __len__(self) -> int:
        return max(0, len(self._records) - 1)

    def read(self, number: int) -> bytearray | None:
        """None if it is missing or damaged."""
        if self._file is not None and number < len(self):
            start, size, checksum = self._records[number + 1]
            with suppress(OSError):
                if start + size <= os.fstat(self._file.fileno()).st_size:
                    os.preadv(self._file.fileno(), [record := bytearray(size)], start)
                    return record if zlib.crc32(record) == checksum else None
        return None

    def begin(self, or_temporary: bool = False) -> None:
        """Starts it anew. Raises OSError if the folder cannot be written, or another process is at it."""
        self.close()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # It may hold weights, which are as private as the model.
            self._file = open(os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o600), "r+b")  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self._is_partial:  # its last writer has just renamed it
                raise BlockingIOError
            self._file.truncate(0)
        except OSError:
            self.close()
            if not or_temporary:
                raise
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.append(self._identity)

    def append(self, record: Any) -> None:
        """Takes any buffer of bytes that is not empty."""
        assert self._file is not None
        self._file.write(_HEADER.pack(len(record), checksum := zlib.crc32(record)))
        self._records.append((self._file.tell(), len(record), checksum))
        self._file.write(record)
        self._file.flush()

    def finish(self) -> None:
        """From now on other processes find it."""
        with suppress(OSError):
            if self._is_partial:
                self._partial.replace(self._path)

    def discard(self) -> None:
        with suppress(OSError):
            (self._partial if self._is_partial else self._path).unlink()
        self.close()

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # on a full disk
                self._file.close()
        self._file, self._records = None, []

    @property
    def _is_partial(self) -> bool:
        with suppress(OSError):
            return self._file is not None and os.path.samestat(
                os.fstat(self._file.fileno()), self._partial.stat()
            )
        return False
