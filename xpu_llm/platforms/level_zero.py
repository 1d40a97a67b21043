"""The free memory of Intel's GPUs, from Level Zero if it is installed. OpenCL has no such query."""

import ctypes
from ctypes import byref, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

_PCI_PROPERTIES, _MEMORY_STATE = 0x2, 0x1E  # zes_structure_type_t
_HEAD = ("type", c_uint32), ("next", c_void_p)


class _PciProperties(ctypes.Structure):
    _fields_ = (*_HEAD, ("address", c_uint32 * 4), ("speed", c_int64 * 2), ("counters", ctypes.c_uint8 * 3))


class _MemoryState(ctypes.Structure):
    _fields_ = (*_HEAD, ("health", c_uint32), ("free", c_uint64), ("size", c_uint64))


@cache
def free_bytes() -> dict[str, int]:
    """By PCI address, for the GPUs that tell."""
    try:
        library = ctypes.CDLL("libze_loader.so.1")
        if library.zesInit(0):
            return {}
    except (OSError, AttributeError):  # none, or an old one
        return {}
    found = {}
    for device in (
        d for driver in _handles(library.zesDriverGet) for d in _handles(library.zesDeviceGet, driver)
    ):
        pci, modules = _PciProperties(_PCI_PROPERTIES), _handles(library.zesDeviceEnumMemoryModules, device)
        state = _MemoryState(_MEMORY_STATE)
        if len(modules) == 1 and not (
            library.zesDevicePciGetProperties(device, byref(pci))
            or library.zesMemoryGetState(modules[0], byref(state))
        ):
            found["{:04x}:{:02x}:{:02x}.{:x}".format(*pci.address)] = state.free
    return found


def _handles(function: Any, *owner: c_void_p) -> list[c_void_p]:
    count = c_uint32()
    if function(*owner, byref(count), None):
        return []
    handles = (c_void_p * count.value)()
    return [] if function(*owner, byref(count), handles) else [c_void_p(handle) for handle in handles]
