"""Memory of an OpenCL device as a torch tensor, which can be viewed, filled and copied, and nothing else.

So the loader, the swap space and the collectives treat it as they do any GPU's memory.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_aten = torch.ops.aten


class Rectangle(NamedTuple):
    """Runs of bytes at even distances."""

    offset: int
    width: int
    height: int
    pitch: int


class Memory(Protocol):
    """The host's side of a copy is contiguous bytes. All return when the work is done."""

    def read(self, rectangle: Rectangle, host: Tensor) -> None: ...
    def write(self, rectangle: Rectangle, host: Tensor) -> None: ...
    def clear(self, offset: int, size: int) -> None: ...


class DeviceTensor(Tensor):
    memory: Memory
    _view: Tensor  # on the meta device, where torch computes the views

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["DeviceTensor"], memory: Memory, view: Tensor) -> "DeviceTensor":
        tensor: DeviceTensor = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=view.dtype,
            device=torch.device("cpu"),
        )
        tensor.memory, tensor._view = memory, view
        return tensor

    @classmethod
    def of_bytes(cls, memory: Memory, size: int) -> "DeviceTensor":
        return cls(memory, torch.empty(size, dtype=torch.uint8, device="meta"))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"

    @property
    def offset_bytes(self) -> int:
        return int(self.storage_offset()) * self.itemsize

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, *others = args
        if op.is_view:
            views = op(first._view, *others, **kwargs or {})
            return (
                cls(first.memory, views)
                if isinstance(views, Tensor)
                else [cls(first.memory, v) for v in views]
            )
        if op in (_aten._to_copy.default, _aten.clone.default):
            return first._download().to((kwargs or {}).get("dtype") or first.dtype)
        if op is _aten.zero_.default and first.is_contiguous():
            first.memory.clear(first.offset_bytes, first.nbytes)
        elif op in (_aten.copy_.default, _aten.fill_.Scalar, _aten.fill_.Tensor):
            source = others[0]._download() if isinstance(others[0], cls) else torch.as_tensor(others[0])
            first._upload(source) if isinstance(first, cls) else first.copy_(source)
        else:
            raise NotImplementedError(f"{op} cannot work on the memory of an OpenCL device")
        return first

    def _download(self) -> Tensor:
        host = torch.empty(self.shape, dtype=self.dtype)
        for rectangle, piece in self._pieces(host):
            self.memory.read(rectangle, piece)
        return host

    def _upload(self, source: Tensor) -> None:
        for rectangle, piece in self._pieces(source.to(self.dtype).expand(self.shape).contiguous()):
            self.memory.write(rectangle, piece)

    def _pieces(self, host: Tensor) -> Iterator[tuple[Rectangle, Tensor]]:
        if not host.numel():
            return
        axes = [
            (self.itemsize, 1)
        ]  # lengths and strides in bytes, the innermost first, joined where they can be
        for length, stride in zip(reversed(self.shape), reversed(self.stride()), strict=True):
            if stride * self.itemsize == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0] * length, axes[-1][1]
            elif length > 1:
                axes.append((length, stride * self.itemsize))
        (width, _), *outer = axes
        height, pitch = outer.pop(0) if outer and outer[0][1] >= width else (1, width)
        starts = product(*(range(0, length * stride, stride) for length, stride in reversed(outer)))
        flat = host.as_strided((host.numel(),), (1,)).view(torch.uint8)
        for start, piece in zip(starts, flat.split(width * height), strict=True):
            yield Rectangle(self.offset_bytes + sum(start), width, height, pitch), piece


def same_view(a: Tensor, b: Tensor) -> bool:
    """Of two tensors on the device."""
    assert isinstance(a, DeviceTensor)
    assert isinstance(b, DeviceTensor)
    return a.memory is b.memory and (a.offset_bytes, a.shape, a.stride()) == (
        b.offset_bytes,
        b.shape,
        b.stride(),
    )
