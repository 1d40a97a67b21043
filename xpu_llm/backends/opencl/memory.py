"""A table's buffers on an OpenCL device, and the copies that a step needs."""

from collections.abc import Iterator, Sequence
from ctypes import c_int64

from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.device_memory import allocations, bytes_around, carve, is_towers, padded_bytes
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.opencl.commands import Commands, Kind, When
from xpu_llm.backends.opencl.device import Device
from xpu_llm.backends.opencl.lowering.launch import Scaled
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.backends.ops import Batch
from xpu_llm.base.sizes import round_up
from xpu_llm.memory.buffer import Buffer, Flow, Place
from xpu_llm.memory.buffer import Kind as BufferKind

# Large inputs, of which a step uploads only its own rows.
_BY_ROW = ("block_tables", "history", "bias_tokens", "bias_values", "mask")


class OpenClMemory:
    """The caller gets a step's inputs and outputs in the host's memory."""

    def __init__(self, device: Device, progress: c_int64) -> None:
        self._device, self._progress = device, progress
        self._on_device: dict[int, Tensor] = {}
        self._blocks: dict[Flow, Tensor] = {}  # on the host
        self._whole_inputs: set[int] = set()

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = allocate_on_host([b for b in buffers if b.place is Place.HOST], OPENCL, self._progress)
        for group, size in allocations(
            [b for b in buffers if b.place is Place.DEVICE and not b.flow], OPENCL
        ):
            tensors |= carve(self._zeros(size), group, OPENCL)
        for flow in Flow:
            if group := sorted((b for b in buffers if b.flow is flow), key=_order):
                size = sum(padded_bytes(buffer, OPENCL) for buffer in group)
                block = Buffer(flow, BufferKind.ACTIVATIONS, (size,))
                (host,) = allocate_on_host([block], OPENCL, self._progress).values()
                self._on_device[id(host)] = device = self._zeros(round_up(size, OPENCL.page_bytes))
                self._blocks[flow] = host
                tensors |= carve(host, group, OPENCL)
                for name, tensor in carve(device, group, OPENCL).items():
                    self._on_device[id(tensors[name])] = tensor
        self._whole_inputs |= {
            id(tensors[b.name]) for b in buffers if b.flow is Flow.IN and not _is_by_row(b)
        }
        return tensors

    def on_device(self, tensor: Tensor) -> Tensor:
        return self._on_device.get(id(tensor), tensor)

    def upload(self, commands: Commands, calls: Sequence[Call]) -> None:
        """What those calls read."""
        host = self._blocks[Flow.IN]
        used = bytes_around([t for call in calls for t in call.tensors if id(t) in self._whole_inputs])
        size = Scaled(None, plus=used.stop - used.start)
        commands.copy(Kind.WRITE, host[used], size, device=self.on_device(host)[used])
        by_row = {id(tensor): (tensor, when) for call in calls for tensor, when in _inputs_by_row(call)}
        for tensor, when in by_row.values():
            if id(tensor) in self._on_device and id(tensor) not in self._whole_inputs:
                commands.copy(Kind.WRITE, tensor, Scaled(when.count, tensor[0].nbytes), when)

    def download(self, commands: Commands) -> None:
        """It waits for all work before it."""
        if Flow.OUT in self._blocks:  # only a pipeline's last stage has results
            host = self._blocks[Flow.OUT]
            commands.copy(Kind.READ, host, Scaled(None, plus=len(host)))
        commands.finish()

    def _zeros(self, size: int) -> Tensor:
        self._progress.value += 1
        return self._device.allocate(size)


def _is_by_row(buffer: Buffer) -> bool:
    return buffer.name.rpartition(".")[2] in _BY_ROW and not is_towers(buffer)


def _order(buffer: Buffer) -> tuple[bool, bool]:
    return _is_by_row(buffer), is_towers(buffer)


def _inputs_by_row(call: Call) -> Iterator[tuple[Tensor, When]]:
    """Each with the count of its rows, and any signs that they are used."""
    if isinstance(batch := call.operands.get("batch"), Batch):
        yield batch.block_tables, When(batch.sequence_count)
    if call.op == "sample":
        rows = call.operands["rows"]
        yield rows.history, When(call.count, signs=rows.history_length)
        yield rows.bias_tokens, When(call.count, signs=rows.bias_count)
        yield rows.bias_values, When(call.count, signs=rows.bias_count)
        yield rows.mask, When(call.count, signs=rows.has_mask)
