"""A second cache in the host's memory, for the blocks of preempted requests."""

from collections.abc import Callable

from xpu_llm.backends.interface import Backend, BlockCopies
from xpu_llm.engine.sampler import fill
from xpu_llm.models.decoder import Decoder
from xpu_llm.scheduler.step_plan import Copies, Swaps


class SwapSpace:
    def __init__(self, decoder: Decoder, backend: Backend, block_size: int) -> None:
        memory, caches = decoder.tensors["swap"], decoder.caches
        slots = memory.nbytes // sum(cache[:, :, 0].nbytes for cache in caches)
        self.blocks = slots // block_size
        while backend.traits.cache_slots(self.blocks * block_size) > slots:
            self.blocks -= 1
        slots = backend.traits.cache_slots(self.blocks * block_size)
        sizes = [cache[:, :, 0].nbytes * slots for cache in caches]
        pairs = [
            (cache, piece.view(cache.dtype).view(*cache.shape[:2], slots, cache.shape[3]))
            for cache, piece in zip(caches, memory[: sum(sizes)].split(sizes), strict=True)
        ]
        self._copies = BlockCopies.bind(decoder.tensors, "copies")

        def copy_out() -> None:
            for cache, swap in pairs:
                backend.copy_blocks(self._copies, block_size, cache, swap)

        def copy_back() -> None:
            for cache, swap in pairs:
                backend.copy_blocks(self._copies, block_size, swap, cache)

        self._copy_out, self._copy_back = backend.record(copy_out), backend.record(copy_back)

    def copy(self, swaps: Swaps) -> None:
        self._run(swaps.out, self._copy_out)
        self._run(swaps.back, self._copy_back)

    def _run(self, copies: Copies, replay: Callable[[], None]) -> None:
        capacity = len(self._copies.source_blocks)
        for first in range(0, len(copies), capacity):
            sources, targets = zip(*copies[first : first + capacity], strict=True)
            fill(self._copies.count, [len(sources)])
            fill(self._copies.source_blocks, sources)
            fill(self._copies.target_blocks, targets)
            replay()
