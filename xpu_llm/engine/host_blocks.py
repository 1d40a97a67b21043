"""Blocks of one cache in main memory, for the swap space and for the second tier."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import BlockCopies
from xpu_llm.engine.sampler import fill
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Copies

_Pairs = list[tuple[Tensor, Tensor]]  # from which tensor to which


class HostBlocks:
    """Each of the cache's tensors has a twin there, which differs only in its length."""

    def __init__(self, decoder: Decoder, backend: Backend, cpu: Backend | None, cache: Cache) -> None:
        """`cpu` has the caches of offloaded layers."""
        self._backend, self._is_paged = backend, isinstance(cache, PagedCache)
        self._copies = BlockCopies.bind(decoder.tensors, "copies")
        self._block_size = decoder.limits.block_size
        self._axis = 2 if self._is_paged else 0  # the one that counts slots or states
        # The widest elements first, so that each twin stays aligned.
        held = sorted(decoder.cache_tensors(cache), key=lambda pair: -pair[0].itemsize)
        self.tensors = [tensor for tensor, _ in held]
        self._owners = [cpu if cpu and is_on_cpu else backend for _, is_on_cpu in held]
        self._sizes = [tensor.nbytes // tensor.shape[self._axis] for tensor in self.tensors]

    def size_bytes(self, blocks: int) -> int:
        return self._length(blocks) * sum(self._sizes)

    def lay_out(self, memory: Tensor, blocks: int) -> None:
        """At the front of `memory`. Then `copy_out` and `copy_in` work."""
        length, axis = self._length(blocks), self._axis
        pieces = memory[: self.size_bytes(blocks)].split([length * size for size in self._sizes])
        twins = [
            piece.view(tensor.dtype).view(*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
            for tensor, piece in zip(self.tensors, pieces, strict=True)
        ]
        copier = self._block_copier if self._is_paged and twins else self._state_copier
        self.copy_out = copier(list(zip(self.tensors, twins, strict=True)))
        self.copy_in = copier(list(zip(twins, self.tensors, strict=True)))

    def _length(self, blocks: int) -> int:
        if not self._is_paged:
            return blocks
        return max((owner.traits.cache_slots(blocks * self._block_size) for owner in self._owners), default=0)

    def _block_copier(self, pairs: _Pairs) -> Callable[[Copies], None]:
        def ops() -> None:
            for owner, (source, target) in zip(self._owners, pairs, strict=True):
                owner.copy_blocks(self._copies, self._block_size, source, target)

        return partial(self._replay, self._backend.record(ops))

    def _state_copier(self, pairs: _Pairs) -> Callable[[Copies], None]:
        def copy(copies: Copies) -> None:
            for read, written in copies:
                for source, target in pairs:
                    target[written].copy_(source[read])
                self._backend.progress.value += 1

        return copy

    def _replay(self, replay: Callable[[], None], copies: Copies) -> None:
        capacity = len(self._copies.source_blocks)
        for first in range(0, len(copies), capacity):
            sources, targets = zip(*copies[first : first + capacity], strict=True)
            fill(self._copies.count, [len(sources)])
            fill(self._copies.source_blocks, sources)
            fill(self._copies.target_blocks, targets)
            replay()
