"""What the server can read of an engine process without its help, even after its death."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

_FIELD_BYTES = ctypes.sizeof(ctypes.c_int64)
_BYTES = 4 * _FIELD_BYTES


def create_health_file() -> int:
    descriptor = os.memfd_create("xpu-llm-health")
    os.ftruncate(descriptor, _BYTES)
    return descriptor


class WorkerHealth:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a file to share, they belong to this process alone."""
        memory = mmap.mmap(descriptor, _BYTES)
        # The work itself raises it. A heartbeat thread would go on beating through a hang.
        self.progress = ctypes.c_int64.from_buffer(memory)
        # The highest id in the latest step. Requests run in order, so later ones had no part in it.
        self.newest_request = ctypes.c_int64.from_buffer(memory, _FIELD_BYTES)
        self.is_waiting = ctypes.c_int64.from_buffer(memory, 2 * _FIELD_BYTES)
        self.checks_collectives = ctypes.c_int64.from_buffer(memory, 3 * _FIELD_BYTES)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For another rank. When all stand still, the one that does not wait is at fault."""
        self.is_waiting.value += 1
        try:
            yield
        finally:
            self.is_waiting.value -= 1
