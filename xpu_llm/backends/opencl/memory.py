"""A table's buffers on an OpenCL device, and the copies that a step needs."""

from collections.abc import Sequence
from ctypes import c_int64

from torch import Tensor

from xpu_llm.backends.device_memory import allocations, carve, padded_bytes
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.opencl.commands import Commands, Kind, When
from xpu_llm.backends.opencl.device import Device
from xpu_llm.backends.opencl.lowering.launch import Scaled
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.base.sizes import round_up
from xpu_llm.memory.buffer import Buffer, Flow, Place
from xpu_llm.memory.buffer import Kind as BufferKind

# Large inputs, of which a step uploads only its own rows: their count, and the signs that they are used.
_BY_ROW = {
    "block_tables": ("batch.sequence_count", None),
    "history": ("head.count", "sampling.history_length"),
    "bias_tokens": ("head.count", "sampling.bias_count"),
    "bias_values": ("head.count", "sampling.bias_count"),
    "mask": ("head.count", "sampling.has_mask"),
}


class OpenClMemory:
    """The caller gets a step's inputs and outputs in the host's memory."""

    def __init__(self, device: Device, progress: c_int64) -> None:
        self._device, self._progress = device, progress
        self._on_device: dict[int, Tensor] = {}
        self._on_host: dict[str, Tensor] = {}
        self._blocks: dict[Flow, tuple[Tensor, int]] = {}  # on the host, and the bytes that every step copies

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = allocate_on_host([b for b in buffers if b.place is Place.HOST], OPENCL, self._progress)
        for group, size in allocations(
            [b for b in buffers if b.place is Place.DEVICE and not b.flow], OPENCL
        ):
            tensors |= carve(self._zeros(size), group, OPENCL)
        for flow in Flow:
            if group := sorted((b for b in buffers if b.flow is flow), key=_is_by_row):
                size = sum(padded_bytes(buffer, OPENCL) for buffer in group)
                block = Buffer(flow, BufferKind.ACTIVATIONS, (size,))
                (host,) = allocate_on_host([block], OPENCL, self._progress).values()
                self._on_device[id(host)] = device = self._zeros(round_up(size, OPENCL.page_bytes))
                self._blocks[flow] = host, sum(padded_bytes(b, OPENCL) for b in group if not _is_by_row(b))
                self._on_host |= carve(host, group, OPENCL)
                for name, tensor in carve(device, group, OPENCL).items():
                    tensors[name] = self._on_host[name]
                    self._on_device[id(tensors[name])] = tensor
        return tensors

    def on_device(self, tensor: Tensor) -> Tensor:
        return self._on_device.get(id(tensor), tensor)

    def upload(self, commands: Commands) -> None:
        host, usual_bytes = self._blocks[Flow.IN]
        commands.copy(Kind.WRITE, host, Scaled(None, plus=usual_bytes))
        for name, tensor in self._on_host.items():
            if (rule := _BY_ROW.get(name.partition(".")[2])) is not None:
                count, signs = self._on_host[rule[0]], self._on_host.get(rule[1] or "")
                commands.copy(Kind.WRITE, tensor, Scaled(count, tensor[0].nbytes), When(count, signs=signs))

    def download(self, commands: Commands) -> None:
        """It waits for all work before it."""
        if Flow.OUT in self._blocks:  # only a pipeline's last stage has results
            host, size = self._blocks[Flow.OUT]
            commands.copy(Kind.READ, host, Scaled(None, plus=size))
        commands.finish()

    def _zeros(self, size: int) -> Tensor:
        self._progress.value += 1
        return self._device.allocate(size)


def _is_by_row(buffer: Buffer) -> bool:
    return buffer.name.partition(".")[2] in _BY_ROW
