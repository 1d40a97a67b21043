"""The layers that share one block table per request. Reuse, swapping and freeing go through their group."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

from xpu_llm.scheduler.block_pool import BlockPool
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import Swaps
from xpu_llm.spec.sizes import ceil_div


@dataclass
class _Holding:
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # each covers all tokens up to its block's end
    published: int = 0
    swapped: list[int] = field(default_factory=list)  # blocks of the swap space, while it waits
    swapped_tokens: int = 0


class FullAttentionGroup:
    """Keeps a block for every token of a request."""

    def __init__(self, blocks: int, block_size: int, reuse_prefixes: bool, swap_blocks: int = 0) -> None:
        self.pool = BlockPool(blocks)
        self.swap_pool = BlockPool(swap_blocks)
        self._block_size = block_size
        self._reuse_prefixes = reuse_prefixes
        self._holdings: dict[int, _Holding] = {}
        self._out: list[tuple[int, int]] = []
        self._back: list[tuple[int, int]] = []

    def table(self, request: Request) -> tuple[int, ...]:
        return tuple(self._holdings[request.id].blocks)

    def cached_tokens(self, request: Request) -> int:
        """How many leading tokens of a waiting request are in the cache or the swap space."""
        found = len(self._cached_blocks(request, request.reusable)) * self._block_size
        return max(found, self._holding(request).swapped_tokens)

    def can_admit(self, request: Request, cached_tokens: int) -> bool:
        in_use = sum(not self.pool.is_free(block) for block in self._cached_blocks(request, cached_tokens))
        return self._blocks_for(len(request.tokens)) - in_use <= self.pool.free_count

    def admit(self, request: Request, cached_tokens: int) -> None:
        """Takes blocks for all known tokens, so that reading a prompt never has to preempt."""
        holding = self._holding(request)
        holding.blocks = self._cached_blocks(request, cached_tokens)
        holding.published = len(holding.blocks)
        for block in holding.blocks:
            self.pool.share(block)
        self.grow(request, len(request.tokens))
        gone = slice(holding.published, self._blocks_for(cached_tokens))
        self._back += zip(holding.swapped[gone], holding.blocks[gone], strict=True)
        self._release_swapped(holding)

    def grow(self, request: Request, tokens: int) -> bool:
        """Makes room for so many tokens, if there is any."""
        blocks = self._holdings[request.id].blocks
        missing = self._blocks_for(tokens) - len(blocks)
        if missing > self.pool.free_count:
            return False
        blocks.extend(self.pool.take() for _ in range(missing))
        return True

    def publish(self, request: Request, tokens: int) -> None:
        """Offers the full blocks among the first `tokens` for reuse."""
        if self._reuse_prefixes:
            holding = self._holdings[request.id]
            for index in range(holding.published, tokens // self._block_size):
                self.pool.publish(holding.blocks[index], self._digest(request, index))
                holding.published += 1

    def preempt(self, request: Request) -> None:
        """Frees the request's blocks. Their content goes to the swap space if all of it fits."""
        blocks = self._holdings[request.id].blocks[: self._blocks_for(request.computed)]
        self.release(request)
        if len(blocks) <= self.swap_pool.free_count:
            swapped = [self.swap_pool.take() for _ in blocks]
            self._holdings[request.id] = _Holding(swapped=swapped, swapped_tokens=request.computed)
            self._out += zip(blocks, swapped, strict=True)

    def take_swaps(self) -> Swaps:
        """The copies that have become due since the last call."""
        swaps = Swaps(tuple(self._out), tuple(self._back))
        self._out, self._back = [], []
        return swaps

    def release(self, request: Request) -> None:
        holding = self._holdings.pop(request.id, _Holding())
        # The end goes first: a block is of no use once one before it is gone.
        for block in reversed(holding.blocks):
            self.pool.release(block)
        self._release_swapped(holding)

    def _release_swapped(self, holding: _Holding) -> None:
        for block in holding.swapped:
            self.swap_pool.release(block)
        holding.swapped, holding.swapped_tokens = [], 0

    def _holding(self, request: Request) -> _Holding:
        return self._holdings.setdefault(request.id, _Holding())

    def _blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self._block_size)

    def _cached_blocks(self, request: Request, tokens: int) -> list[int]:
        blocks: list[int] = []
        for index in range(tokens // self._block_size):
            if (block := self.pool.find(self._digest(request, index))) is None:
                break
            blocks.append(block)
        return blocks

    def _digest(self, request: Request, index: int) -> bytes:
        digests = self._holding(request).digests
        while len(digests) <= index:
            start = len(digests) * self._block_size
            content = array("i", request.tokens[start : start + self._block_size]).tobytes()
            # Cryptographic, since a collision would hand one user another's context.
            digests.append(blake2b(b"".join(digests[-1:]) + content, digest_size=32).digest())
        return digests[index]
