"""Tells what a failure was. torch, C++ and the drivers report most as a plain RuntimeError."""

import errno
import re

# Level Zero's are UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY, _OUT_OF_HOST_MEMORY and _OUT_OF_RESOURCES.
_OUT_OF_MEMORY = re.compile(
    "out.of.(device.|host.)?memory|ERROR_OUT_OF_RESOURCES|can(no|')t allocate memory|bad_alloc|ALLOC_FAILED",
    re.I,
)
# After any of CUDA's, the process cannot use the GPU again.
_DEVICE_LOST = re.compile(
    "ERROR_DEVICE_LOST|illegal (memory access|instruction)|misaligned address|unspecified launch failure"
    "|device-side assert|uncorrectable ECC|launch timed out|busy or unavailable"
)


class DeviceLostError(RuntimeError):
    pass


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or _OUT_OF_MEMORY.search(str(error)) is not None
    )


def is_device_lost(error: BaseException) -> bool:
    return isinstance(error, DeviceLostError) or _DEVICE_LOST.search(str(error)) is not None


def is_link_lost(error: BaseException) -> bool:
    """The process at the other end has gone. Gloo has no type of error for that."""
    words = ("by peer", "Broken pipe", "Connection refused", "Connection closed", "remote process exited")
    return isinstance(error, ConnectionError) or any(word in str(error) for word in words)
