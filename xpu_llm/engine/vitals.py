"""What the server can read of an engine process without its help, even after its death."""

import ctypes
import mmap
import os

_FIELD_BYTES = ctypes.sizeof(ctypes.c_int64)
_BYTES = 2 * _FIELD_BYTES


def create_vitals_file() -> int:
    descriptor = os.memfd_create("xpu-llm-vitals")
    os.ftruncate(descriptor, _BYTES)
    return descriptor


class Vitals:
    def __init__(self, descriptor: int = -1) -> None:
        """Without a file to share, they belong to this process alone."""
        memory = mmap.mmap(descriptor, _BYTES)
        # The work itself raises it. A heartbeat thread would go on beating through a hang.
        self.progress = ctypes.c_int64.from_buffer(memory)
        # The highest id in the latest step. Requests run in order, so later ones had no part in it.
        self.newest_request = ctypes.c_int64.from_buffer(memory, _FIELD_BYTES)
