"""A backend: ops, memory and a layout for weights. Each has a default in plain torch."""

from collections.abc import Callable, Sequence
from ctypes import c_int64
from pkgutil import resolve_name

import torch
from torch import Tensor

from xpu_llm.backends.host_memory import allocate_on_host
from xpu_llm.backends.ops import BlockCopies
from xpu_llm.backends.plain_cache import by_blocks
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.memory.buffer import Buffer
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.devices import GpuUse


class Backend(TorchOps):
    """Constructed as `Backend(threads, progress)`; one for a GPU also gets its `GpuUse`.

    The work itself must raise `progress`, inside long ops too: when it stands still for --step-timeout,
    the process counts as hung.
    """

    traits: BackendTraits
    description = "plain torch"
    _most_copied_bytes = 8 * MIB  # at a time, which stays within the ops' temporaries

    def __init__(self, threads: int, progress: c_int64) -> None:
        self.progress = progress

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        """Zeroed tensors by name, really in memory."""
        return allocate_on_host(buffers, self.traits, self.progress)

    def quantize(self, format: WeightFormat, weight: Tensor) -> Tensor:
        """The codec's canonical bytes, for a backend that has a faster way to them."""
        return codec(format).quantize(weight)

    def finish_loading(self) -> None:
        """Called once, between the last `pack` and the first step."""

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that has the effect of calling `ops`, which does nothing but call ops."""
        return ops

    def record_large(self, ops: Callable[[], None]) -> Callable[[], None]:
        """As `record`, for work that is too long to gain from a graph."""
        return self.record(ops)

    def start(self, recording: Callable[[], None]) -> Callable[[], None] | None:
        """If the device can run it alone now, sets it going and returns a function that waits for it."""
        return None

    def copy_blocks(self, copies: BlockCopies, block_size: int, source: Tensor, target: Tensor) -> None:
        """Between two caches that differ only in their slots, and perhaps in which memory holds them."""
        count = int(copies.count)
        sources, targets = (
            blocks[:count].tolist() for blocks in (copies.source_blocks, copies.target_blocks)
        )
        for origin, copy in zip(by_blocks(source, block_size), by_blocks(target, block_size), strict=True):
            step = max(1, self._most_copied_bytes * origin.shape[2] // origin.nbytes)
            for first in range(0, count, step):
                self._copy_blocks(origin, sources[first : first + step], copy, targets[first : first + step])
                self.progress.value += 1

    def _copy_blocks(self, source: Tensor, read: list[int], target: Tensor, written: list[int]) -> None:
        """In one transfer. Both are `by_blocks`."""
        blocks = source.index_select(2, torch.tensor(read, device=source.device)).to(target.device)
        target.index_copy_(2, torch.tensor(written, device=target.device), blocks)

    def peak_bytes(self) -> int | None:
        """The most that a GPU's allocator has held since the last recording."""
        return None


def settle_vector_math() -> None:
    """Makes MKL choose its kernels on one thread.

    If two threads make the first call, one may get a kernel with errors of 2e-4 (pytorch/pytorch#188792).
    That call is usually for the rotary table, so replies would differ from one start to the next.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").cos().sin().exp()


def create_backend(
    traits: BackendTraits, threads: int, progress: c_int64, use: GpuUse | None = None
) -> Backend:
    settle_vector_math()
    try:
        backend_type = resolve_name(traits.implementation)
    except ImportError as error:
        extra = " Install it: pip install 'xpu-llm[triton]'" if error.name == "triton" else ""
        raise InputError(f"This backend cannot be loaded: {error}.{extra}") from None
    backend: Backend = backend_type(threads, progress, *([use] if use else []))
    return backend
