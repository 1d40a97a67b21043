"""A second set of caches in the host's memory, for the blocks of preempted requests."""

import sys
from collections.abc import Callable, Sequence

from xpu_llm.base.search import largest
from xpu_llm.engine.host_blocks import HostBlocks
from xpu_llm.layers.caches import Cache
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Swaps

_ALIGNMENT_BYTES = 4


class SwapSpace:
    """Each cache has the share of it that it has of the caches' bytes."""

    def __init__(self, decoder: Decoder, host_blocks: Callable[[Cache], HostBlocks]) -> None:
        self._caches = {cache: host_blocks(cache) for cache in decoder.batches}
        self.blocks: dict[Cache, int] = {}
        sizes = {cache: sum(t.nbytes for t in own.tensors) for cache, own in self._caches.items()}
        memory, first = decoder.tensors["swap"], 0
        for cache, own in self._caches.items():
            size = memory.nbytes * sizes[cache] // (sum(sizes.values()) or 1)
            size -= size % _ALIGNMENT_BYTES
            own.lay_out(memory[first:], blocks := _blocks_within(own, size))
            # Without tensors, its layers are all in other stages.
            self.blocks[cache], first = blocks if own.tensors else sys.maxsize, first + size

    def copy_out(self, swaps: Sequence[Swaps]) -> None:
        for group, own in zip(swaps, self._caches.values(), strict=True):
            own.copy_out(group.out)

    def copy_in(self, swaps: Sequence[Swaps]) -> None:
        for group, own in zip(swaps, self._caches.values(), strict=True):
            own.copy_in(group.back)


def _blocks_within(own: HostBlocks, size: int) -> int:
    return largest(0, size, lambda blocks: own.size_bytes(blocks) <= size)
