"""Files in the user's cache folder. Each may be deleted or damaged at any time, which costs only time."""

import fcntl
import hashlib
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

PARTIAL_SUFFIX = ".partial"  # of a file that is being written. Its writer holds a lock on it.
_HEADER = struct.Struct("<II")  # of a record: its size and its checksum
_READ_AHEAD_BYTES = 32 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "xpu-llm"


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class CacheFile:
    """Records of bytes, by number. It has those of one `identity`, which replace any others of that name."""

    def __init__(self, name: str, identity: str) -> None:
        self.path, self._identity = cache_folder() / name, identity.encode()
        self._partial = self.path.with_suffix(PARTIAL_SUFFIX)  # one name, so that kills leave at most one
        self._file: IO[bytes] | None = None
        self._records: list[tuple[int, int]] = []  # where each begins, and its size; only as far as asked for
        self._next = self._listed = self.bytes_for([])
        with suppress(OSError):
            self._file = self.path.open("rb", buffering=0)
        if self._read_at(0, len(self._identity)) != bytearray(self._identity):
            self.close()

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def bytes_for(self, record_sizes: Iterable[int]) -> int:
        return _HEADER.size + len(self._identity) + sum(_HEADER.size + size for size in record_sizes)

    def __len__(self) -> int:
        with suppress(OSError, struct.error):  # the second at its end
            while self._file is not None:
                size, _ = _HEADER.unpack(os.pread(self._file.fileno(), _HEADER.size, self._listed))
                end = self._listed + _HEADER.size + size
                if not size or end > os.fstat(self._file.fileno()).st_size:  # not written, or cut off
                    break
                self._records.append((self._listed, size))
                self._listed = end
        return len(self._records)

    def read(self, number: int) -> bytearray | None:
        """None if it is missing or damaged."""
        return self._read_at(*self._records[number]) if number < len(self) else None

    def read_next(self, size: int) -> bytearray | None:
        """From the first record on. That needs no list of them, which for a large model would be long."""
        start, self._next = self._next, self._next + _HEADER.size + size
        if self._file is not None:
            with suppress(OSError):  # so that the disk works while this one is used
                ahead = start + _READ_AHEAD_BYTES, self._next - start
                os.posix_fadvise(self._file.fileno(), *ahead, os.POSIX_FADV_WILLNEED)
        return self._read_at(start, size)

    def begin(self, reserved_bytes: int = 0) -> None:
        """Starts it anew. Raises OSError if the folder cannot be written, or another process is at it."""
        self.close()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # It may hold weights, which are as private as the model.
            descriptor = os.open(self._partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            self._file = open(descriptor, "r+b")  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not self._is_partial:  # its last writer has just renamed it
                raise BlockingIOError
            self._file.truncate(0)
            self._file.truncate(reserved_bytes)  # so that other processes see what it will take
            self.append(self._identity)
        except OSError:
            self.close()
            raise

    def claim(self, size: int) -> bool:
        """Whether the disk has set so much aside, so that no `append` will find it full."""
        assert self._file is not None
        with suppress(OSError):
            os.posix_fallocate(self._file.fileno(), 0, size)
            return True
        return False

    def begin_temporary(self) -> None:
        """Starts it anew outside the cache, to last until it is closed."""
        self.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.append(self._identity)

    def append(self, record: Any) -> None:
        """Takes any buffer of bytes that is not empty."""
        assert self._file is not None
        self._file.write(_HEADER.pack(len(record), self._checksum(record, self._file.tell())))
        self._file.write(record)
        self._file.flush()

    def finish(self) -> None:
        """From now on other processes find it."""
        with suppress(OSError):
            if self._file is not None and self._is_partial:
                self._file.truncate()
                self._partial.replace(self.path)

    def discard(self) -> None:
        with suppress(OSError):
            if self._is_at(path := self._partial if self._is_partial else self.path):
                path.unlink()
        self.close()

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):  # on a full disk
                self._file.close()
        self._file, self._records = None, []
        self._next = self._listed = self.bytes_for([])

    def _read_at(self, start: int, size: int) -> bytearray | None:
        if self._file is not None:
            with suppress(OSError):
                header, record = bytearray(_HEADER.size), bytearray(size)
                is_whole = os.preadv(self._file.fileno(), [header, record], start) == _HEADER.size + size
                if is_whole and _HEADER.unpack(header) == (size, self._checksum(record, start)):
                    return record
        return None

    def _checksum(self, record: Any, start: int) -> int:
        """A sound record from another place or another file fails it too."""
        return zlib.crc32(record, zlib.crc32(b"%s %d" % (self._identity, start)))

    @property
    def _is_partial(self) -> bool:
        return self._is_at(self._partial)

    def _is_at(self, path: Path) -> bool:
        with suppress(OSError):
            return self._file is not None and os.path.samestat(os.fstat(self._file.fileno()), path.stat())
        return False
