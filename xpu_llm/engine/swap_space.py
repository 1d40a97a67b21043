"""A second set of caches in the host's memory, for the blocks of preempted requests."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import BlockCopies
from xpu_llm.engine.sampler import fill
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Copies, Swaps

_Pairs = list[tuple[Tensor, Tensor]]  # from which tensor to which
_Copier = Callable[[Copies], None]
_ALIGNMENT_BYTES = 4


class SwapSpace:
    """Each cache has the share of it that it has of the caches' bytes."""

    def __init__(self, decoder: Decoder, backend: Backend, cpu: Backend | None) -> None:
        """`cpu` has the caches of offloaded layers."""
        self._backend, self._block_size = backend, decoder.limits.block_size
        self._copies = BlockCopies.bind(decoder.tensors, "copies")
        self._copiers: list[tuple[_Copier, _Copier]] = []
        self.blocks: dict[Cache, int] = {}
        held = {cache: decoder.cache_tensors(cache) for cache in decoder.batches}
        by_cache = {cache: [tensor for tensor, _ in pairs] for cache, pairs in held.items()}
        self._owners = {
            id(tensor): cpu if cpu and is_on_cpu else backend
            for pairs in held.values()
            for tensor, is_on_cpu in pairs
        }
        memory, first = decoder.tensors["swap"], 0
        all_bytes = sum(tensor.nbytes for tensors in by_cache.values() for tensor in tensors)
        for cache, tensors in by_cache.items():
            size = memory.nbytes * sum(tensor.nbytes for tensor in tensors) // all_bytes
            size -= size % _ALIGNMENT_BYTES
            self._divide(cache, tensors, memory[first : first + size])
            first += size

    def copy(self, swaps: Sequence[Swaps]) -> None:
        for group, (copy_out, copy_back) in zip(swaps, self._copiers, strict=True):
            copy_out(group.out)
            copy_back(group.back)

    def _divide(self, cache: Cache, tensors: list[Tensor], memory: Tensor) -> None:
        if not tensors:  # its layers are all in other stages
            self._copiers.append((self._state_copier([]),) * 2)
            self.blocks[cache] = sys.maxsize
            return
        axis = 2 if isinstance(cache, PagedCache) else 0  # the one that counts slots or states
        tensors = sorted(tensors, key=lambda tensor: -tensor.itemsize)  # so that each stays aligned
        sizes = [tensor.nbytes // tensor.shape[axis] for tensor in tensors]
        blocks = length = memory.nbytes // sum(sizes)
        if isinstance(cache, PagedCache):
            blocks //= self._block_size
            while self._slots(blocks) > length:
                blocks -= 1
            length = self._slots(blocks)
        pieces = memory[: length * sum(sizes)].split([length * size for size in sizes])
        out = [
            (tensor, piece.view(tensor.dtype).view(*tensor.shape[:axis], length, *tensor.shape[axis + 1 :]))
            for tensor, piece in zip(tensors, pieces, strict=True)
        ]
        copier = self._block_copier if isinstance(cache, PagedCache) else self._state_copier
        self._copiers.append((copier(out), copier([(swap, tensor) for tensor, swap in out])))
        self.blocks[cache] = blocks

    def _slots(self, blocks: int) -> int:
        return max(owner.traits.cache_slots(blocks * self._block_size) for owner in self._owners.values())

    def _block_copier(self, pairs: _Pairs) -> _Copier:
        def ops() -> None:
            for source, target in pairs:
                owner = self._owners.get(id(source)) or self._owners[id(target)]
                owner.copy_blocks(self._copies, self._block_size, source, target)

        return partial(self._replay, self._backend.record(ops))

    def _state_copier(self, pairs: _Pairs) -> _Copier:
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
