"""This machine's OpenCL devices. `python -m xpu_llm.platforms.opencl xpu|cuda|cpu` prints them as JSON.

The process that plans asks that way, so that it holds no driver.
"""

import ctypes
import json
import os
import struct
import sys
from functools import cache
from importlib.metadata import distributions
from typing import Any

import pyopencl as cl

from xpu_llm.platforms import level_zero

_VENDORS = {"xpu": 0x8086, "cuda": 0x10DE}
# Queries of extensions, which pyopencl does not know.
_SUB_GROUP_SIZES, _PCI_ADDRESS, _PCI_ID = 0x4108, 0x410F, 0x4251


@cache
def loader() -> ctypes.CDLL:
    """It finds OpenCL's functions in the loader that pyopencl is linked with."""
    return ctypes.CDLL(sys.modules["pyopencl._cl"].__file__)


def devices(kind: str) -> list[cl.Device]:
    """The loader looks for drivers once, so a process asks for one kind."""
    found: dict[str, cl.Device] = {}
    if kind == "cpu":  # pip's copy of Intel's runtime is not registered with the system
        files = (file for runtime in distributions(name="intel-opencl-rt") for file in runtime.files or ())
        if runtime := next((file for file in files if file.name == "libintelocl.so"), None):
            os.environ.setdefault("OCL_ICD_VENDORS", os.path.normpath(str(runtime.locate())))
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # there is no driver
        return []
    # Mesa's driver may show a GPU as well, without its maker's extensions.
    for platform in sorted(platforms, key=lambda platform: not platform.name.startswith(("Intel", "NVIDIA"))):
        for device in platform.get_devices():
            is_gpu = device.type & cl.device_type.GPU and device.vendor_id == _VENDORS.get(kind)
            if is_gpu or (kind == "cpu" and device.type & cl.device_type.CPU):
                found.setdefault(identity(device), device)
    return list(found.values())


def identity(device: cl.Device) -> str:
    """Its PCI address as Linux writes it, or failing that its name."""
    address = _raw_info(device, _PCI_ADDRESS)
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*struct.unpack("4I", address)) if address else str(device.name)


def is_intel_gpu(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.GPU) and bool(device.vendor_id == _VENDORS["xpu"])


def sub_group_sizes(device: cl.Device) -> list[int]:
    return [size for (size,) in struct.iter_unpack("N", _raw_info(device, _SUB_GROUP_SIZES))]


def _raw_info(device: cl.Device, query: int) -> bytes:
    """Empty if the device does not know the query."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
    handle, room = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(len(value))
    has_failed = loader().clGetDeviceInfo(handle, query, room, value, ctypes.byref(size))
    return b"" if has_failed else value.raw[: size.value]


def _described(device: cl.Device, index: int) -> dict[str, Any]:
    return {
        "name": device.name.strip(),
        "index": index,
        "uuid": identity(device),
        "driver": device.driver_version,
        "device_id": int.from_bytes(_raw_info(device, _PCI_ID), sys.byteorder),
        "memory_bytes": device.global_mem_size,
        "max_allocation_bytes": device.max_mem_alloc_size,
        "free_bytes": level_zero.free_bytes().get(identity(device)) if is_intel_gpu(device) else None,
        "integrated": bool(device.host_unified_memory),
    }


if __name__ == "__main__":
    print(json.dumps([_described(device, index) for index, device in enumerate(devices(sys.argv[1]))]))
