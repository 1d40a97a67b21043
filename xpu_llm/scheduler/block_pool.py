"""Cache blocks with reference counts. A free block keeps its content, and can be found by it."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self._references = [0] * size
        # The next to go comes first, and all that are spare go before any that is kept.
        self._spare: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._spare) + len(self._kept)

    @property
    def held_share(self) -> float:
        return 1 - self.free_count / len(self._references)

    def is_free(self, block: int) -> bool:
        return self._references[block] == 0

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def take(self) -> int:
        block = next(iter(self._spare or self._kept))
        if (digest := self._digest_of.pop(block, None)) is not None:
            del self._block_of[digest]
        self.share(block)
        return block

    def share(self, block: int) -> None:
        self._spare.pop(block, None)
        self._kept.pop(block, None)
        self._references[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, block: int, is_outdated: bool = False) -> None:
        """An outdated block can still be found, but its request has moved on and will hardly be back."""
        self._references[block] -= 1
        if self._references[block] == 0:
            is_findable = block in self._digest_of
            free = self._kept if is_findable and not is_outdated else self._spare
            free[block] = None
            free.move_to_end(block, last=is_findable)
