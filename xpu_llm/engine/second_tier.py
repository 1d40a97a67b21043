"""A rank's part of the prefix cache's second tier, in memory that outlives its process.

Each slot has the digest of its content. That is erased before the content changes, and written after, so
whenever the process dies, a slot with a digest is whole.
"""

import mmap
import os
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_int64
from hashlib import blake2b

import numpy
import torch
from numpy.typing import NDArray

from xpu_llm.base.sizes import MIB, round_up
from xpu_llm.engine.host_blocks import HostBlocks
from xpu_llm.layers.caches import Cache
from xpu_llm.memory.second_tier import ALIGNMENT_BYTES, DIGEST_BYTES
from xpu_llm.scheduler.step_plan import Swaps

_TOUCHED_AT_ONCE_BYTES = 256 * MIB
# A busy GPU computes blocks nearly as fast as they cross to the host. Saving gets this share of the time.
_SHARE_OF_TIME = 0.02
_MOST_SECONDS_AT_ONCE = 0.5


def trim(file: int | None, size: int) -> None:
    """Gives back what an earlier plan had more, before the engine allocates."""
    if file is not None and os.fstat(file).st_size > size:
        os.ftruncate(file, 0)


class SecondTierMemory:
    def __init__(
        self,
        file: int | None,
        size: int,
        blocks: Mapping[Cache, int],
        host_blocks: Callable[[Cache], HostBlocks],
        identity: object,
        progress: c_int64,
    ) -> None:
        """What `file` holds is kept if it was written with the same `identity` and blocks."""
        memory, first = _mapped(file, size, progress), ALIGNMENT_BYTES
        self._caches: list[tuple[HostBlocks, NDArray[numpy.uint8]]] = []
        for cache, count in blocks.items():
            digests = memory[first:][: count * DIGEST_BYTES].view(count, DIGEST_BYTES).numpy()
            first += round_up(digests.nbytes, ALIGNMENT_BYTES)
            (own := host_blocks(cache)).lay_out(memory[first:], count)
            first += round_up(own.size_bytes(count), ALIGNMENT_BYTES)
            self._caches.append((own, digests))
        layout = [(cache.name, count) for cache, count in blocks.items()]
        mark, header = blake2b(repr((identity, layout)).encode()).digest(), memory[:ALIGNMENT_BYTES].numpy()
        if header.tobytes() != mark:
            header.fill(0)
            for _, digests in self._caches:
                digests.fill(0)
            header[:] = numpy.frombuffer(mark, numpy.uint8)
        self._busy_until = 0.0  # when its share of the time will have paid for the saves so far

    def digests(self) -> list[list[bytes | None]]:
        """By cache and slot."""
        return [[row.tobytes() if row.any() else None for row in digests] for _, digests in self._caches]

    @property
    def may_save(self) -> bool:
        return (self._busy_until - time.monotonic()) * _SHARE_OF_TIME < _MOST_SECONDS_AT_ONCE

    def copy_out(self, swaps: Sequence[Swaps]) -> None:
        for group, (own, digests) in zip(swaps, self._caches, strict=True):
            if not group.saves:
                continue
            started, (blocks, slots, contents) = time.monotonic(), zip(*group.saves, strict=True)
            digests[list(slots)] = 0
            own.copy_out(tuple(zip(blocks, slots, strict=True)))
            digests[list(slots)] = numpy.frombuffer(b"".join(contents), numpy.uint8).reshape(-1, DIGEST_BYTES)
            self._busy_until = max(self._busy_until, started) + (time.monotonic() - started) / _SHARE_OF_TIME

    def copy_in(self, swaps: Sequence[Swaps]) -> None:
        for group, (own, _) in zip(swaps, self._caches, strict=True):
            own.copy_in(group.loads)


def _mapped(file: int | None, size: int, progress: c_int64) -> torch.Tensor:
    # `ulimit -f` bounds a file in memory too.
    if file is None or 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:
        file = -1
    else:
        os.ftruncate(file, size)
    memory = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
    for piece in memory.split(_TOUCHED_AT_ONCE_BYTES):
        # If the pages are not to be had, fail now and not in mid-reply. Reading takes them too.
        piece[:: mmap.PAGESIZE // 4].max()
        progress.value += 1
    return memory
