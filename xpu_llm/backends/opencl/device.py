"""One OpenCL device: its queue, its memory, and what its errors mean."""

import contextlib
import weakref
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy
import pyopencl as cl
from torch import Tensor

from xpu_llm.backends.faults import DeviceLostError
from xpu_llm.backends.opencl.tensor import DeviceTensor, Rectangle
from xpu_llm.base.errors import UserError
from xpu_llm.base.sizes import format_bytes
from xpu_llm.platforms import opencl
from xpu_llm.spec.devices import Gpu

_STATUS: Any = cl.status_code
_OUT_OF_MEMORY = (_STATUS.MEM_OBJECT_ALLOCATION_FAILURE, _STATUS.OUT_OF_HOST_MEMORY)
# After a reset of the GPU, Intel's driver answers with the first and NVIDIA's also with the last.
_LOST = (
    _STATUS.OUT_OF_RESOURCES,
    _STATUS.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
    _STATUS.DEVICE_NOT_AVAILABLE,
    _STATUS.INVALID_COMMAND_QUEUE,
)


def error_for(status: int, action: str) -> Exception:
    kind = MemoryError if status in _OUT_OF_MEMORY else DeviceLostError if status in _LOST else RuntimeError
    return kind(f"OpenCL answered {_STATUS.to_string(status, '%d')} while {action}")


@contextlib.contextmanager
def doing(action: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise error_for(error.code, action) from None


class Device:
    def __init__(self, device: cl.Device) -> None:
        self.device = device
        with doing("opening the device"):
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)
        self.allocated_bytes = 0

    def allocate(self, size: int) -> DeviceTensor:
        """Zeroed, which also makes a lazy driver find the memory now."""
        try:
            memory = Allocation(self, size)
            memory.clear(0, size)
        except (cl.Error, DeviceLostError, MemoryError) as error:
            held = format_bytes(self.allocated_bytes)
            raise MemoryError(
                f"The driver refused {format_bytes(size)} more beside {held}: {error}"
            ) from None
        self.allocated_bytes += size
        weakref.finalize(memory, self._freed, size)
        return DeviceTensor.of_bytes(memory, size)

    def upload_aside(self, source: Tensor, target: Tensor) -> None:
        assert isinstance(target, DeviceTensor)
        assert isinstance(target.memory, Allocation)
        with doing("copying"):
            cl.enqueue_copy(
                self._second_queue, target.memory.buffer, source.numpy(), dst_offset=target.offset_bytes
            )

    def flush(self) -> None:
        """A driver may hold work back until then."""
        with doing("running a step"):
            self.queue.flush()

    @cached_property
    def _second_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context)

    def _freed(self, size: int) -> None:
        self.allocated_bytes -= size


class Allocation:
    def __init__(self, device: Device, size: int) -> None:
        self.buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
        self._queue = device.queue

    def read(self, rectangle: Rectangle, host: Tensor) -> None:
        self._copy(host.numpy(), self.buffer, rectangle, "src_offset")

    def write(self, rectangle: Rectangle, host: Tensor) -> None:
        self._copy(self.buffer, host.numpy(), rectangle, "dst_offset")

    def copy_to(self, own: Rectangle, target: "Allocation", other: Rectangle) -> None:
        """It does not wait, since the queue keeps the order."""
        where: dict[str, Any] = {"region": (own.width, own.height)}
        for side, (offset, _, _, pitch) in (("src", own), ("dst", other)):
            where |= {f"{side}_origin": (offset % pitch, offset // pitch), f"{side}_pitches": (pitch,)}
        with doing("copying"):
            cl.enqueue_copy(self._queue, target.buffer, self.buffer, **where)

    def clear(self, offset: int, size: int) -> None:
        zero = numpy.zeros(1 if (offset | size) % 4 else 4, numpy.uint8)
        with doing("clearing memory"):
            if size:
                cl.enqueue_fill_buffer(self._queue, self.buffer, zero, offset, size).wait()

    def _copy(self, target: Any, source: Any, rectangle: Rectangle, offset_name: str) -> None:
        offset, width, height, pitch = rectangle
        where: dict[str, Any] = {offset_name: offset}
        if height > 1:
            where = {"buffer_origin": (offset % pitch, offset // pitch), "host_origin": (0, 0)}
            where |= {"region": (width, height), "buffer_pitches": (pitch,), "host_pitches": (width,)}
        with doing("copying"):
            cl.enqueue_copy(self._queue, target, source, **where)


@cache  # a draft model shares it
def open_device(gpu: Gpu) -> Device:
    for device in opencl.devices(gpu.kind):
        if opencl.identity(device) == gpu.uuid:
            return Device(device)
    raise UserError(f"The {gpu.name} is no longer there. `xpu-llm doctor` may say why.")
