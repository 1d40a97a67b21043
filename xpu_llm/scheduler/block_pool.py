"""Cache blocks with reference counts. A free block keeps its content, and can be found by it."""

from collections import OrderedDict
from enum import Enum, auto


class Worth(Enum):
    """Of a free block that can be found. It decides which goes first."""

    OUTDATED = auto()  # its request has moved on, and will hardly be back
    GUESSED = auto()  # some other request may want it
    KEPT = auto()


class BlockPool:
    def __init__(self, size: int, promised: int = 0) -> None:
        """The latest `promised` kept blocks outlast the guessed ones."""
        self._promised = promised
        self._references = [0] * size
        self._worths = [Worth.KEPT] * size
        # In each, the next to go comes first.
        self._spare: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))
        self._guessed: OrderedDict[int, None] = OrderedDict()
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._spare) + len(self._guessed) + len(self._kept)

    @property
    def spare_count(self) -> int:
        """So many can be taken before a promised one goes."""
        return self.free_count - min(len(self._kept), self._promised)

    @property
    def held_share(self) -> float:
        return 1 - self.free_count / len(self._references)

    def is_free(self, block: int) -> bool:
        return self._references[block] == 0

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def take(self) -> int:
        has_surplus = len(self._kept) > self._promised
        block = next(iter(self._spare or (self._kept if has_surplus else self._guessed) or self._kept))
        if (digest := self._digest_of.pop(block, None)) is not None:
            del self._block_of[digest]
        self.share(block)
        return block

    def share(self, block: int) -> None:
        """That shows it to be worth keeping."""
        self._worths[block] = Worth.KEPT
        for free in (self._spare, self._guessed, self._kept):
            free.pop(block, None)
        self._references[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def release(self, block: int, worth: Worth | None = Worth.KEPT) -> None:
        """None: as it was last judged."""
        self._references[block] -= 1
        self._worths[block] = worth = worth or self._worths[block]
        if self._references[block] == 0:
            is_findable = block in self._digest_of
            free = self._guessed if worth is Worth.GUESSED else self._kept
            free = free if is_findable and worth is not Worth.OUTDATED else self._spare
            free[block] = None
            free.move_to_end(block, last=is_findable)

    def outdate(self, digest: bytes) -> None:
        if (block := self.find(digest)) is not None:
            self.share(block)
            self.release(block, Worth.OUTDATED)
