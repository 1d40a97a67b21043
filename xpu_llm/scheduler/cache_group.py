"""The layers that share one cache. Reuse, swapping and freeing go through their group."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from xpu_llm.scheduler.block_pool import BlockPool
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.second_tier import SecondTier
from xpu_llm.scheduler.step_plan import Blocks, Swaps

# A chat template ends a prompt with tokens, such as the start of a thought, that the next turn leaves out.
TEMPLATE_TOKENS = 8


class CacheGroup(ABC):
    def __init__(self, pool: BlockPool, block_size: int, reuse_prefixes: bool, swap_blocks: int) -> None:
        self.pool = pool
        self.second_tier: SecondTier | None = None
        self.swap_pool = BlockPool(swap_blocks)
        self._block_size = block_size
        self._reuse_prefixes = reuse_prefixes
        self._swapped: dict[int, list[int]] = {}  # the swap space's blocks, by request
        self._out: list[tuple[int, int]] = []
        self._back: list[tuple[int, int]] = []

    @abstractmethod
    def cached_tokens(self, request: Request, most: int) -> int:
        """The most leading tokens, up to `most`, from which a waiting request can go on with this cache."""

    @abstractmethod
    def can_admit(self, request: Request, cached_tokens: int) -> bool:
        """Whether it has room to read its known tokens, so that doing so need not preempt."""

    @abstractmethod
    def admit(self, request: Request, cached_tokens: int) -> None:
        """Takes what is cached or swapped of so many tokens."""

    @abstractmethod
    def grow(self, request: Request, tokens: int) -> bool:
        """Makes room to compute up to so many tokens, if there is any."""

    @abstractmethod
    def plan_row(self, request: Request, start: int, end: int) -> Blocks:
        """The blocks of a row for which `grow` has made room."""

    def takes_drafts(self, request: Request) -> bool:
        """Whether it could take them back now."""
        return True

    @abstractmethod
    def plan_drafts(self, request: Request, row: Blocks, start: int, end: int, rows_left: int) -> Blocks:
        """The blocks of a planned row once it goes on with drafts. So many rows share what is spare."""

    def plan_draft_step(self, request: Request, position: int) -> Blocks:
        """The blocks of a row that is one draft token."""
        return self.plan_row(request, position, position + 1)

    @abstractmethod
    def blocks_for_mtp(self, request: Request) -> Blocks:
        """As they are now. It changes nothing."""

    def kept_tokens(self, request: Request, accepted: int) -> int:
        """From how many it can go on, if so many of its tokens are left after drafts."""
        return accepted

    @abstractmethod
    def commit(self, request: Request) -> None:
        """After a row has run and `request.computed` has moved."""

    def settled_until(self, request: Request) -> int:
        """After `plan_row`: a row that ends before so many tokens may skip the three calls above."""
        return 0

    @abstractmethod
    def held_blocks(self, request: Request) -> Sequence[int]:
        """Those that a running request needs to go on."""

    def can_swap(self, request: Request) -> bool:
        return len(self.held_blocks(request)) <= self.swap_pool.free_count

    def swap_out(self, request: Request) -> None:
        blocks = self.held_blocks(request)
        self.release(request)
        self._swapped[request.id] = swapped = [self.swap_pool.take() for _ in blocks]
        self._out += zip(blocks, swapped, strict=True)

    def take_swaps(self) -> Swaps:
        """The copies that have become due since the last call."""
        saves, loads = self.second_tier.take_copies() if self.second_tier else ((), ())
        swaps = Swaps(tuple(self._out), saves, tuple(self._back), loads)
        self._out, self._back = [], []
        return swaps

    def release(self, request: Request) -> None:
        self._release_held(request)
        self._release_swapped(request)

    @abstractmethod
    def _release_held(self, request: Request) -> None: ...

    def _release_swapped(self, request: Request) -> None:
        for block in self._swapped.pop(request.id, ()):
            self.swap_pool.release(block)

    def _find(self, request: Request, index: int) -> int | None:
        """The block that was published for the tokens up to the end of the request's block `index`."""
        return self.pool.find(request.digest(index, self._block_size)) if self._reuse_prefixes else None

    def _is_cached(self, request: Request, index: int) -> bool:
        """In either tier."""
        if not self._reuse_prefixes:
            return False
        digest, tier = request.digest(index, self._block_size), self.second_tier
        return self.pool.find(digest) is not None or (tier is not None and tier.pool.find(digest) is not None)

    def _load(self, digest: bytes, block: int) -> None:
        assert self.second_tier is not None
        self.second_tier.load(digest, block)

    def _next_turn(self, request: Request) -> int:
        """From where that goes on, if its template rewrites this reply."""
        return self._aligned(request.prompt_length - TEMPLATE_TOKENS)

    def _aligned(self, tokens: int) -> int:
        return tokens // self._block_size * self._block_size
