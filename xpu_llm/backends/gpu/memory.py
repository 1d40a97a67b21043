"""A table's buffers on a GPU, in the allocations that the planner has counted."""

from collections.abc import Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.device_memory import allocations, bytes_around, carve, is_towers, padded_bytes
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.memory.buffer import Buffer, Flow, Place

# Large and seldom used, so they lie behind the other inputs, and cross only when a step asks for them.
_OCCASIONAL = ("sampling.history", "sampling.bias_tokens", "sampling.bias_values", "sampling.mask")


class GpuMemory:
    """The caller gets a step's inputs and outputs in the host's memory. Each kind crosses in one copy."""

    def __init__(self, device: str, progress: c_int64) -> None:
        self.view = HostView()
        self._device = device
        self._progress = progress
        self._on_gpu: dict[int, Tensor] = {}
        self._blocks: dict[Flow, tuple[Tensor, Tensor]] = {}  # on the host, and on the GPU
        self._usual: set[int] = set()  # the inputs that are not occasional

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = allocate_on_host([b for b in buffers if b.place is Place.HOST], GPU, self._progress)
        for group, _ in allocations([b for b in buffers if b.place is Place.DEVICE and b.flow is None], GPU):
            tensors |= carve(self._zeros(group), group, GPU)
        for flow in Flow:
            if group := sorted((b for b in buffers if b.flow is flow), key=_order):
                gpu = self._zeros(group)
                self._blocks[flow] = torch.zeros(len(gpu), dtype=torch.uint8, pin_memory=True), gpu
                on_host, on_gpu = (carve(block, group, GPU) for block in self._blocks[flow])
                for name, tensor in on_host.items():
                    self._on_gpu[id(tensor)] = on_gpu[name]
                    self.view.pair(on_gpu[name], tensor)
                tensors |= on_host
        self._usual |= {
            id(tensors[b.name]) for b in buffers if b.flow is Flow.IN and b.name not in _OCCASIONAL
        }
        return tensors

    def on_gpu(self, tensor: Tensor) -> Tensor:
        return self._on_gpu.get(id(tensor), tensor)

    def upload(self) -> None:
        host, gpu = self._blocks[Flow.IN]
        gpu.copy_(host, non_blocking=True)

    def usual_inputs(self, calls: Sequence[Call]) -> tuple[Tensor, Tensor]:
        """The bytes that every step of those calls uploads: on the host, and on the GPU."""
        used = bytes_around([t for call in calls for t in call.tensors if id(t) in self._usual])
        host, gpu = self._blocks[Flow.IN]
        return host[used], gpu[used]

    def upload_step(self, usual: tuple[Tensor, Tensor], occasional: Sequence[Tensor], rows: int) -> None:
        """With the first rows of those occasional inputs that this step uses."""
        host, gpu = usual
        gpu.copy_(host, non_blocking=True)
        for tensor in occasional:
            self.on_gpu(tensor)[:rows].copy_(tensor[:rows], non_blocking=True)

    def download(self, api: Any) -> None:
        """Waits for all work before it."""
        if Flow.OUT not in self._blocks:  # only a pipeline's last stage has results
            api.synchronize()
            return
        host, gpu = self._blocks[Flow.OUT]
        host.copy_(gpu)

    def _zeros(self, group: Sequence[Buffer]) -> Tensor:
        self._progress.value += 1
        size = sum(padded_bytes(buffer, GPU) for buffer in group)
        return torch.zeros(size, dtype=torch.uint8, device=self._device)


def _order(buffer: Buffer) -> tuple[bool, bool]:
    return buffer.name in _OCCASIONAL, is_towers(buffer)
