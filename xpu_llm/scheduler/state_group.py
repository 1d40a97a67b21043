"""Recurrent states. A state cannot be cut back, so a prefix is reused only where a snapshot was taken.

A snapshot lies at the end of a block of keys and values. One is taken where a request may be continued:
shortly before its prompt ends, where it parts from an earlier request, and wherever it has got to.
"""

from dataclasses import dataclass, field

from xpu_llm.base.run import Limits
from xpu_llm.layers.caches import StateCache
from xpu_llm.scheduler.cache_group import CacheGroup
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import StateBlocks

# A chat template ends a prompt with tokens, such as the start of a thought, that the next turn leaves out.
_TEMPLATE_TOKENS = 8


@dataclass
class _Holding:
    block: int
    source: int | None = None  # a snapshot, until the first row has read it
    pending: dict[int, int] = field(default_factory=dict)  # planned snapshots' blocks, by their tokens
    latest: int | None = None  # the tokens of the snapshot that the next one outdates


class StateGroup(CacheGroup):
    """A snapshot is held only during a step, so running requests never wait for one."""

    def __init__(self, cache: StateCache, limits: Limits, reuse_prefixes: bool, swap_blocks: int = 0) -> None:
        super().__init__(cache.blocks, limits.block_size, reuse_prefixes and cache.snapshots > 0, swap_blocks)
        self._snapshots_left = cache.snapshots  # of those that may be written at once
        self._holdings: dict[int, _Holding] = {}

    def cached_tokens(self, request: Request, most: int) -> int:
        indices = reversed(range(most // self._block_size))
        found = (index + 1 for index in indices if self._find(request, index) is not None)
        return next(found, 0) * self._block_size

    def can_admit(self, request: Request, cached_tokens: int) -> bool:
        source = self._source(request, cached_tokens)
        return 1 + (source is not None and self.pool.is_free(source)) <= self.pool.free_count

    def admit(self, request: Request, cached_tokens: int) -> None:
        if (source := self._source(request, cached_tokens)) is not None:
            self.pool.share(source)
        holding = self._holdings[request.id] = _Holding(self.pool.take(), source)
        if cached_tokens and source is None:
            self._back.append((self._swapped[request.id][0], holding.block))
        self._release_swapped(request)

    def grow(self, request: Request, tokens: int) -> bool:
        if request.id not in self._holdings and self.pool.free_count:
            self._holdings[request.id] = _Holding(self.pool.take())
        return request.id in self._holdings

    def plan_row(self, request: Request, start: int, end: int) -> StateBlocks:
        holding, snapshots = self._holdings[request.id], []
        for tokens in sorted({*self._landmarks(request), self._aligned(end)}):
            if not (self._reuse_prefixes and start < tokens <= end):
                continue
            is_there = tokens <= len(request.tokens) and self._snapshot(request, tokens) is not None
            if not is_there and self._snapshots_left and self.pool.free_count:
                self._outdate_latest(request)
                holding.latest = None if tokens in self._landmarks(request) else tokens
                self._snapshots_left -= 1
                holding.pending[tokens] = self.pool.take()
                snapshots.append((tokens, holding.pending[tokens]))
        is_first = holding.source is not None and start == request.computed
        source = holding.source if is_first else holding.block
        return StateBlocks(source if start else None, holding.block, tuple(snapshots))

    def commit(self, request: Request) -> None:
        holding = self._holdings[request.id]
        self._release_source(holding)
        for tokens in [tokens for tokens in holding.pending if tokens <= request.computed]:
            digest = request.digest(tokens // self._block_size - 1, self._block_size)
            self.pool.publish(holding.pending[tokens], digest)
            self._release_pending(holding, tokens)

    def held_blocks(self, request: Request) -> list[int]:
        return [self._holdings[request.id].block] if request.computed else []

    def _release_held(self, request: Request) -> None:
        if (holding := self._holdings.pop(request.id, None)) is not None:
            self._release_source(holding)
            for tokens in list(holding.pending):
                self._release_pending(holding, tokens)
            self.pool.release(holding.block)

    def _outdate_latest(self, request: Request) -> None:
        """Or a long reply's snapshots would push out everyone else's."""
        latest = self._holdings[request.id].latest
        if (
            latest is not None
            and latest <= request.computed
            and (block := self._snapshot(request, latest)) is not None
        ):
            self.pool.share(block)
            self.pool.release(block, is_outdated=True)

    def _release_source(self, holding: _Holding) -> None:
        if holding.source is not None:
            self.pool.release(holding.source)
            holding.source = None

    def _release_pending(self, holding: _Holding, tokens: int) -> None:
        self.pool.release(holding.pending.pop(tokens))
        self._snapshots_left += 1

    def _source(self, request: Request, cached_tokens: int) -> int | None:
        return None if cached_tokens in (0, request.swapped) else self._snapshot(request, cached_tokens)

    def _snapshot(self, request: Request, tokens: int) -> int | None:
        return self._find(request, tokens // self._block_size - 1)

    def _landmarks(self, request: Request) -> tuple[int, int]:
        return self._aligned(request.prompt_length - _TEMPLATE_TOKENS), request.shared

    def _aligned(self, tokens: int) -> int:
        return tokens // self._block_size * self._block_size
