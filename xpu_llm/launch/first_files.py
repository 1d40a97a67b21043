"""Lets a restart take files that were touched, moved back or copied again, if their bytes are the same."""

import os
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.checkpoint.stamps import Stamp, changed, stamp_of

_LOWEST_PRIORITY = 19


class FirstFiles:
    """It reads them once, in time that the run does not need. Until then, any new stamp is a change."""

    def __init__(self, stamps: Mapping[str, Stamp]) -> None:
        self._stamps = dict(stamps)
        self._checksums: dict[str, int] = {}
        self._reader = threading.Thread(
            target=self._read_all, args=[dict(stamps)], name="checksums", daemon=True
        )

    def read(self) -> None:
        """Only the first call begins it."""
        if self._reader.ident is None:
            self._reader.start()

    def stamps_now(self, paths: Mapping[str, Stamp]) -> dict[str, Stamp]:
        for path in paths:
            if (stamp := stamp_of(path)) != self._stamps[path]:
                first = self._checksums.get(path)
                if first is None or not stamp.may_be_copy_of(self._stamps[path]) or _checksum(path) != first:
                    raise changed(path)
                self._stamps[path] = stamp
        return {path: self._stamps[path] for path in paths}

    def _read_all(self, stamps: Mapping[str, Stamp]) -> None:
        with suppress(OSError):  # on Linux each thread has its own
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        for path, stamp in stamps.items():
            with suppress(OSError, InputError):
                checksum = _checksum(path)
                if stamp_of(path) == stamp:
                    self._checksums[path] = checksum


def _checksum(path: str) -> int:
    checksum, block = 0, memoryview(bytearray(MIB // 4))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(block):
            checksum = zlib.crc32(block[:count], checksum)
    return checksum
