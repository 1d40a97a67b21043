"""Which of a cache's blocks have a copy in main memory, and which copies are due.

A block is saved soon after it is computed, and not only when it is evicted. So a crash loses little.
"""

from collections import Counter
from collections.abc import Sequence

from xpu_llm.scheduler.block_pool import BlockPool
from xpu_llm.scheduler.step_plan import Copies, Saves


class SecondTier:
    def __init__(self, digests: Sequence[bytes | None]) -> None:
        """With what an earlier engine has left in each slot."""
        self.pool = BlockPool(len(digests), promised=len(digests) // 2)
        self.takes_more = True
        self._saves: dict[int, tuple[int, bytes]] = {}  # by block
        self._loads: list[tuple[int, int]] = []
        self._waiting: Counter[int] = Counter()  # of the saves, by request
        self.is_due = False
        for slot, digest in reversed([(self.pool.take(), digest) for digest in digests]):
            if digest is not None:
                self.pool.publish(slot, digest)
            self.pool.release(slot)

    def hold(self, request_id: int, block: int, digest: bytes, batch: int) -> int | None:
        """The slot that has the block or will have it, if any. The caller releases it in the pool.

        Saves wait until one request has a `batch` of them, since a GPU copies many as fast as one.
        """
        if (slot := self.pool.find(digest)) is None:
            if not (self.takes_more and self.pool.free_count):
                return None
            self._saves[block] = (slot := self.pool.take()), digest
            self.pool.publish(slot, digest)
            self._waiting[request_id] += 1
            self.is_due |= self._waiting[request_id] >= batch
        self.pool.share(slot)
        return slot

    def note_release(self, block: int) -> None:
        """The next step may overwrite it."""
        self.is_due |= block in self._saves

    def load(self, digest: bytes, block: int) -> None:
        slot = self.pool.find(digest)
        assert slot is not None
        self.pool.share(slot)
        self._loads.append((slot, block))

    def take_copies(self) -> tuple[Saves, Copies]:
        """Their slots were held until now, so that no two of them clash."""
        if not (self.is_due or self._loads):
            return (), ()
        saves, loads = tuple((block, *saved) for block, saved in self._saves.items()), tuple(self._loads)
        for slot in reversed([*(slot for slot, _ in loads), *(slot for _, slot, _ in saves)]):
            self.pool.release(slot, None)
        self._saves, self._loads, self._waiting, self.is_due = {}, [], Counter(), False
        return saves, loads
