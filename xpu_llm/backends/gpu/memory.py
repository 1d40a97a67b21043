"""A table's buffers on a GPU, in the allocations that the planner has counted."""

from collections.abc import Iterator, Sequence
from ctypes import c_int64
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.base.sizes import round_up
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
        self._usual_bytes = 0  # of the inputs that every step has

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = allocate_on_host([b for b in buffers if b.place is Place.HOST], GPU, self._progress)
        for group in _allocations([b for b in buffers if b.place is Place.DEVICE and b.flow is None]):
            tensors |= _carve(self._zeros(group), group)
        for flow in Flow:
            if group := sorted((b for b in buffers if b.flow is flow), key=lambda b: b.name in _OCCASIONAL):
                if flow is Flow.IN:
                    self._usual_bytes = sum(_padded_bytes(b) for b in group if b.name not in _OCCASIONAL)
                gpu = self._zeros(group)
                self._blocks[flow] = torch.zeros(len(gpu), dtype=torch.uint8, pin_memory=True), gpu
                on_host, on_gpu = (_carve(block, group) for block in self._blocks[flow])
                for name, tensor in on_host.items():
                    self._on_gpu[id(tensor)] = on_gpu[name]
                    self.view.pair(on_gpu[name], tensor)
                tensors |= on_host
        return tensors

    def on_gpu(self, tensor: Tensor) -> Tensor:
        return self._on_gpu.get(id(tensor), tensor)

    def upload(self) -> None:
        host, gpu = self._blocks[Flow.IN]
        gpu.copy_(host, non_blocking=True)

    def upload_step(self, occasional: Sequence[Tensor], rows: int) -> None:
        """What every step has, and the first rows of those occasional inputs that this one uses."""
        host, gpu = self._blocks[Flow.IN]
        gpu[: self._usual_bytes].copy_(host[: self._usual_bytes], non_blocking=True)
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
        return torch.zeros(sum(map(_padded_bytes, group)), dtype=torch.uint8, device=self._device)


def _padded_bytes(buffer: Buffer) -> int:
    return round_up(buffer.bytes, GPU.alignment_bytes)


def _allocations(buffers: Sequence[Buffer]) -> Iterator[list[Buffer]]:
    shared: list[Buffer] = []
    shared_bytes = 0
    for buffer in buffers:
        if buffer.bytes >= GPU.own_allocation_bytes:
            yield [buffer]
            continue
        if shared_bytes + _padded_bytes(buffer) > GPU.most_shared_bytes:
            yield shared
            shared, shared_bytes = [], 0
        shared.append(buffer)
        shared_bytes += _padded_bytes(buffer)
    if shared:
        yield shared


def _carve(memory: Tensor, group: Sequence[Buffer]) -> dict[str, Tensor]:
    pieces = memory.split([_padded_bytes(buffer) for buffer in group])
    return {
        buffer.name: piece.narrow(0, 0, buffer.bytes).view(getattr(torch, buffer.dtype)).view(buffer.shape)
        for buffer, piece in zip(group, pieces, strict=True)
    }
