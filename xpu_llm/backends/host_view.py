"""What the host knows of a step, so that an op need not wait for the GPU to learn a size."""

from torch import Tensor


class HostView:
    def __init__(self) -> None:
        self.padded_rows: int | None = None  # while a graph is captured
        self._twins: dict[int, Tensor] = {}

    def pair(self, on_gpu: Tensor, on_host: Tensor) -> None:
        self._twins[id(on_gpu)] = on_host

    def of(self, tensor: Tensor) -> Tensor:
        return self._twins.get(id(tensor), tensor)

    def bound(self, count: Tensor) -> int:
        return self.padded_rows or int(self.of(count))
