"""Copies of a cache's blocks to and from main memory.

A transfer costs much more than its bytes do, so scattered blocks pass through one stretch of the device.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from xpu_llm.backends.opencl.device import Allocation
from xpu_llm.backends.opencl.tensor import DeviceTensor, Rectangle


class StagedBlocks:
    """Its planes are [planes, KV heads, blocks, elements]."""

    def __init__(self, staging: Tensor) -> None:
        """`staging` is any buffer that is idle between steps."""
        assert isinstance(staging, DeviceTensor)
        self._staging = staging

    @property
    def most_bytes(self) -> int:
        return self._staging.nbytes

    def read(self, plane: Tensor, blocks: Sequence[int]) -> Tensor:
        if not self._can_stage(plane, blocks):
            return torch.cat([plane[:, :, run.start : run.stop].clone() for _, run in _runs(blocks)], 2)
        for own, staged in self._rectangles(plane, blocks):
            _memory(plane).copy_to(own, _memory(self._staging), staged)
        host = torch.empty(*plane.shape[:2], len(blocks), plane.shape[3], dtype=plane.dtype)
        _memory(self._staging).read(*self._whole(host))
        return host

    def write(self, plane: Tensor, blocks: Sequence[int], host: Tensor) -> None:
        if not self._can_stage(plane, blocks):
            for first, run in _runs(blocks):
                plane[:, :, run.start : run.stop] = host[:, :, first : first + len(run)]
            return
        _memory(self._staging).write(*self._whole(host))
        for own, staged in self._rectangles(plane, blocks):
            _memory(self._staging).copy_to(staged, _memory(plane), own)

    def _can_stage(self, plane: Tensor, blocks: Sequence[int]) -> bool:
        """Within one allocation, which only a small cache shares, OpenCL copies no unlike rectangles."""
        fits = len(blocks) * plane.nbytes // plane.shape[2] <= self.most_bytes
        return fits and _memory(plane) is not _memory(self._staging)

    def _rectangles(self, plane: Tensor, blocks: Sequence[int]) -> Iterator[tuple[Rectangle, Rectangle]]:
        assert isinstance(plane, DeviceTensor)
        size, height = plane.shape[3] * plane.itemsize, plane.shape[0] * plane.shape[1]
        # torch gives an axis of one entry any stride.
        pitch = plane.stride(int(plane.shape[1] > 1)) * plane.itemsize if height > 1 else plane.nbytes
        for first, run in _runs(blocks):
            yield (
                Rectangle(plane.offset_bytes + run.start * size, len(run) * size, height, pitch),
                Rectangle(
                    self._staging.offset_bytes + first * size, len(run) * size, height, len(blocks) * size
                ),
            )

    def _whole(self, host: Tensor) -> tuple[Rectangle, Tensor]:
        return Rectangle(self._staging.offset_bytes, host.nbytes, 1, host.nbytes), host.view(-1).view(
            torch.uint8
        )


def _runs(blocks: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Of neighbours, each with its place in the list."""
    for _, pairs in groupby(enumerate(blocks), key=lambda pair: pair[1] - pair[0]):
        (first, start), *others = pairs
        yield first, range(start, start + 1 + len(others))


def _memory(tensor: Tensor) -> Allocation:
    assert isinstance(tensor, DeviceTensor)
    assert isinstance(tensor.memory, Allocation)
    return tensor.memory
