"""How fast this machine's cores can read its memory."""

import contextlib
import ctypes
import mmap
import time

from xpu_llm.backends.cpu.library import Kernels, chosen_library
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.platforms.host import available_memory_bytes, usable_cores

_PASSES = 10


def read_bytes_per_second() -> float:
    """The best of some passes over a buffer far larger than the caches."""
    mebibytes = max(1, min(GIB, available_memory_bytes() // 4) // MIB)
    kernels = Kernels(chosen_library(), usable_cores(), ctypes.c_int64())
    memory = mmap.mmap(-1, mebibytes * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    ctypes.memset(address, 1, len(memory))  # untouched pages would all read as one page of zeros
    seconds = []
    for _ in range(_PASSES):
        start = time.perf_counter()
        kernels.library.xl_read_memory(kernels.pool, address, mebibytes)
        seconds.append(time.perf_counter() - start)
    return len(memory) / min(seconds)
