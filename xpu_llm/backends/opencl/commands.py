"""Launches and copies as an array that csrc/enqueue.cpp runs through in one call."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from torch import Tensor

from xpu_llm.backends.opencl.device import Allocation, Device, doing, error_for
from xpu_llm.backends.opencl.lowering.launch import Launch, Scaled, Span
from xpu_llm.backends.opencl.programs import Programs
from xpu_llm.backends.opencl.tensor import DeviceTensor
from xpu_llm.base.errors import UserError
from xpu_llm.platforms import opencl

_LIBRARY = "xpu_llm/backends/opencl/lib/libenqueue.so"
_API = (
    "clEnqueueNDRangeKernel",
    "clEnqueueWriteBuffer",
    "clEnqueueReadBuffer",
    "clWaitForEvents",
    "clReleaseEvent",
    "clFlush",
    "clFinish",
)
_ANY_ROWS = range(1, 1 << 31)


class Kind(IntEnum):
    LAUNCH = 0
    WRITE = 1
    READ = 2
    FINISH = 3


@dataclass(frozen=True)
class When:
    """A step whose count is among `rows`, and which has set one of so many `signs`."""

    count: Tensor
    rows: range = _ANY_ROWS
    signs: Tensor | None = None


class _Command(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        ("object", c_void_p),
        ("when", c_void_p),
        *((name, c_int64) for name in ("least", "most")),
        *((name, c_void_p) for name in ("signs", "count")),
        *((name, c_int64) for name in ("times", "plus", "over")),
        *((name, c_size_t) for name in ("items", "second", "third", "offset")),
        ("host", c_void_p),
    )


class Commands:
    """It is filled first, and then called any number of times."""

    def __init__(
        self, device: Device, programs: Programs, on_device: Callable[[Tensor], Tensor], progress: c_int64
    ) -> None:
        """`on_device` gives the device's copy of a step's input or output."""
        self._queue, self._programs, self._on_device = device.queue, programs, on_device
        self._progress = progress
        self._commands: list[_Command] = []
        self._alive: list[object] = []

    def launch(self, launch: Launch, when: When) -> None:
        program, (first, second, third) = launch.program, launch.groups
        kernel = self._programs.kernel(program)
        values: list[Any] = []
        for space, type, name in program.parameters:
            value = launch.arguments[name]
            if not space:
                values.append(struct.pack("f" if type == "float" else "i", value or 0))
            elif isinstance(value, Tensor | Span):
                tensor, offset_bytes, _ = value if isinstance(value, Span) else Span(value, 0)
                memory, start = self._address(tensor)
                values += memory.buffer, struct.pack("Q", start + offset_bytes)
            else:
                values += None, bytes(8)
        with doing(f"giving the kernel {program.kernel} its arguments"):
            for index, argument in enumerate(values):
                kernel.set_arg(index, argument)
        self._alive += kernel, launch
        self._add(Kind.LAUNCH, kernel.int_ptr, when, first, items=program.items, second=second, third=third)

    def copy(
        self,
        kind: Kind,
        host: Tensor,
        size_bytes: Scaled,
        when: When | None = None,
        device: Tensor | None = None,
    ) -> None:
        """Between the fronts of two tensors, by default an input or output and its copy. `finish` ends it."""
        memory, start = self._address(host if device is None else device)
        self._add(kind, memory.buffer.int_ptr, when, size_bytes, offset=start, host=host.data_ptr())

    def finish(self) -> None:
        self._add(Kind.FINISH, None, None, Scaled(None))

    def __call__(self) -> None:
        enqueue, api = _native()
        if status := enqueue(
            api, self._queue.int_ptr, self._array, len(self._array), ctypes.byref(self._progress)
        ):
            raise error_for(status, "running a step")

    @cached_property
    def _array(self) -> Any:
        return (_Command * len(self._commands))(*self._commands)

    def _address(self, tensor: Tensor) -> tuple[Allocation, int]:
        own = self._on_device(tensor)
        assert isinstance(own, DeviceTensor)
        assert isinstance(own.memory, Allocation)
        return own.memory, own.offset_bytes

    def _add(self, kind: Kind, handle: int | None, when: When | None, size: Scaled, **fields: int) -> None:
        fields |= {"times": size.times, "plus": size.plus, "over": size.over, "count": _pointer(size.count)}
        if when is not None:
            fields |= {"when": _pointer(when.count), "signs": _pointer(when.signs)}
            fields |= {"least": when.rows.start, "most": when.rows.stop - 1}
        self._commands.append(_Command(kind, handle, **fields))


def _pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@cache
def _native() -> tuple[Any, Any]:
    # Through the distribution: in a checkout the sources lie here and the libraries elsewhere.
    paths = (Path(str(found.locate_file(_LIBRARY))) for found in distributions(name="xpu-llm"))
    if (path := next((path for path in paths if path.exists()), None)) is None:
        raise UserError(
            "The OpenCL backend is not built. Install the package: `pip install .` in its folder."
        )
    enqueue = ctypes.CDLL(str(path)).xl_enqueue
    enqueue.restype, enqueue.argtypes = c_int32, (c_void_p, c_void_p, c_void_p, c_int64, c_void_p)
    functions = (ctypes.cast(getattr(opencl.loader(), name), c_void_p) for name in _API)
    return enqueue, (c_void_p * len(_API))(*functions)
