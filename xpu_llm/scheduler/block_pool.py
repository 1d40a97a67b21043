"""Cache blocks with reference counts. A free block keeps its content, and can be found by it."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self._references = [0] * size
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))  # next to go first
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._free)

    def is_free(self, block: int) -> bool:
        return block in self._free

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def take(self) -> int:
        block = next(iter(self._free))
        if (digest := self._digest_of.pop(block, None)) is not None:
            del self._block_of[digest]
        self.share(block)
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self._references[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            self._free[block] = None
            # A block that nobody can find again goes before any that somebody might.
            self._free.move_to_end(block, last=block in self._digest_of)
