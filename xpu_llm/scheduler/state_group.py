"""Recurrent states. A state cannot be cut back, so a request goes on only from where one was written.

For prefix reuse, a snapshot lies at the end of a block of keys and values. One is taken where a request may
be continued: shortly before its prompt ends, where it parts from an earlier request, and wherever it has got
to. Spare blocks take more, where a later request may part from this one.

For drafts, spare blocks take the state before them and a few among them. The request goes on from the last
that was accepted, and computes any accepted tokens after that again.
"""

from dataclasses import dataclass, field
from itertools import islice

from xpu_llm.base.run import Limits
from xpu_llm.layers.caches import StateCache
from xpu_llm.scheduler.block_pool import BlockPool, Worth
from xpu_llm.scheduler.cache_group import CacheGroup
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import Blocks, StateBlocks

# Prompts that share much mostly part near their ends. In this order, a few of these still cover the range.
_GUESSED_DISTANCES = (128, 32, 512, 2048, 64, 256, 1024, 8192, 4096, 16384)
_QUARTERS = (2, 1, 3)  # of a draft, after which its states are written
_TOKENS_BETWEEN_SAVES = 256


@dataclass
class _Holding:
    block: int
    source: int | None = None  # a snapshot, until the next row has read it
    pending: dict[int, int] = field(default_factory=dict)  # planned snapshots' blocks, by their tokens
    latest: int | None = None  # the tokens of the snapshot that the next one outdates
    guesses: tuple[int, ...] = ()
    drafted: dict[int, int] = field(default_factory=dict)  # likewise, the states that drafts may go back to
    drafted_until: int = 0  # with drafts, the tokens of the state in `block`
    saved: int = 0  # the tokens of its latest snapshot in the second tier
    is_saved_passing: bool = False  # so that the next one there outdates it


class StateGroup(CacheGroup):
    """A snapshot is held only during a step, so running requests never wait for one."""

    def __init__(self, cache: StateCache, limits: Limits, reuse_prefixes: bool, swap_blocks: int = 0) -> None:
        pool = BlockPool(cache.blocks, promised=cache.snapshots)
        super().__init__(pool, limits.block_size, reuse_prefixes and cache.snapshots > 0, swap_blocks)
        self._snapshots_left = cache.snapshots  # of those that may be written at once
        self._most_running = limits.sequences_per_step
        self._holdings: dict[int, _Holding] = {}

    def cached_tokens(self, request: Request, most: int) -> int:
        indices = reversed(range(most // self._block_size))
        return next((index + 1 for index in indices if self._is_cached(request, index)), 0) * self._block_size

    def can_admit(self, request: Request, cached_tokens: int) -> bool:
        source = self._source(request, cached_tokens)
        return 1 + (source is not None and self.pool.is_free(source)) <= self.pool.free_count

    def admit(self, request: Request, cached_tokens: int) -> None:
        if (source := self._source(request, cached_tokens)) is not None:
            self.pool.share(source)
        holding = self._holdings[request.id] = _Holding(self.pool.take(), source, saved=cached_tokens)
        holding.guesses = self._guesses(request)
        if cached_tokens and cached_tokens == request.swapped:
            self._back.append((self._swapped[request.id][0], holding.block))
        elif cached_tokens and source is None:
            self._load(self._digest(request, cached_tokens), holding.block)
        self._release_swapped(request)

    def grow(self, request: Request, tokens: int) -> bool:
        if request.id not in self._holdings and self.pool.free_count:
            self._holdings[request.id] = _Holding(self.pool.take())
        return request.id in self._holdings

    def plan_row(self, request: Request, start: int, end: int) -> StateBlocks:
        holding, snapshots = self._holdings[request.id], []
        landmarks, reached = self._landmarks(request), self._aligned(end)
        for tokens in dict.fromkeys((*landmarks, reached, *holding.guesses)) if self._reuse_prefixes else ():
            if not start < tokens <= end:
                continue
            is_there = tokens <= len(request.tokens) and self._snapshot(request, tokens) is not None
            if tokens in (*landmarks, reached):
                has_room = self._snapshots_left and self.pool.free_count
            else:  # each other request of the step must still get one
                has_room = self._snapshots_left >= self._most_running and self.pool.spare_count
            if has_room and not is_there:
                self._outdate_latest(request, tokens)
                snapshots.append((tokens, self._add_pending(holding, tokens, self.pool.take())))
        is_first = holding.source is not None and start == request.computed
        source = holding.source if is_first else holding.block
        return StateBlocks(source if start else None, holding.block, tuple(snapshots))

    def takes_drafts(self, request: Request) -> bool:
        return bool(self.pool.spare_count or self._holdings[request.id].drafted)

    def plan_drafts(self, request: Request, row: Blocks, start: int, end: int, rows_left: int) -> StateBlocks:
        assert isinstance(row, StateBlocks)
        holding, share = self._holdings[request.id], max(1, self.pool.spare_count // rows_left)
        wanted = [start, self._aligned(end), *(start + (end - start) * count // 4 for count in _QUARTERS)]
        stops = [at for at in dict.fromkeys(wanted) if start <= at < end and at not in holding.pending]
        holding.drafted, holding.drafted_until = {at: self.pool.take() for at in stops[:share]}, end
        return StateBlocks(row.source, row.target, (*row.snapshots, *holding.drafted.items()))

    def plan_draft_step(self, request: Request, position: int) -> StateBlocks:
        holding = self._holdings[request.id]
        source, holding.drafted_until = holding.block, position + 1
        if self.pool.spare_count and len(holding.drafted) <= len(_QUARTERS):
            holding.drafted[position], holding.block = source, self.pool.take()
        return StateBlocks(source, holding.block)

    def blocks_for_mtp(self, request: Request) -> StateBlocks:
        """No MTP head has a recurrent layer."""
        return StateBlocks(None, self._holdings[request.id].block)

    def kept_tokens(self, request: Request, accepted: int) -> int:
        if not (holding := self._holdings[request.id]).drafted_until:
            return accepted
        return max(at for at in (*holding.drafted, *holding.pending, holding.drafted_until) if at <= accepted)

    def commit(self, request: Request) -> None:
        holding = self._holdings[request.id]
        self._release_source(holding)
        if holding.drafted_until:
            self._take_back_drafts(request)
        for tokens in sorted(tokens for tokens in holding.pending if tokens <= request.computed):
            self.pool.publish(holding.pending[tokens], self._digest(request, tokens))
            if tokens != holding.latest or tokens >= holding.saved + _TOKENS_BETWEEN_SAVES:
                self._save(request, tokens, holding.pending[tokens])
            self._release_pending(holding, tokens, self._worth(request, tokens))

    def held_blocks(self, request: Request) -> list[int]:
        holding = self._holdings[request.id]
        return [holding.block if holding.source is None else holding.source] if request.computed else []

    def _release_held(self, request: Request) -> None:
        if (holding := self._holdings.get(request.id)) is None:
            return
        if (latest := self._published_latest(request)) and (
            block := self._snapshot(request, latest)
        ) is not None:
            self._save(request, latest, block)
        self._release_source(holding)
        for tokens in list(holding.pending):
            self._release_pending(holding, tokens, Worth.KEPT)
        for block in (*holding.drafted.values(), holding.block):
            self.pool.release(block)
        del self._holdings[request.id]

    def _take_back_drafts(self, request: Request) -> None:
        holding, reached = self._holdings[request.id], self._aligned(request.computed)
        states = holding.drafted | {holding.drafted_until: holding.block}
        holding.drafted, holding.drafted_until = {}, 0
        may_keep = self._reuse_prefixes and len(states) > 1 and reached not in holding.pending
        if may_keep and reached in states and self._snapshot(request, reached) is None:
            self._outdate_latest(request, reached)
            self._add_pending(holding, reached, states.pop(reached))
        if request.computed in states:
            holding.block = states.pop(request.computed)
        else:
            holding.block, holding.source = states.popitem()[1], holding.pending[request.computed]
            self.pool.share(holding.source)
        for block in states.values():
            self.pool.release(block)

    def _outdate_latest(self, request: Request, following: int) -> None:
        """Or a long reply's snapshots would push out everyone else's."""
        holding = self._holdings[request.id]
        if latest := self._published_latest(request):
            self.pool.outdate(self._digest(request, latest))
            holding.latest = None
        if following not in (*self._landmarks(request), *holding.guesses):
            holding.latest = following

    def _published_latest(self, request: Request) -> int | None:
        latest = self._holdings[request.id].latest
        return latest if latest and latest <= request.computed else None

    def _save(self, request: Request, tokens: int, block: int) -> None:
        """A state is large, and a few tokens are computed sooner than it is copied."""
        holding, tier = self._holdings[request.id], self.second_tier
        if tier is None or tokens < _TOKENS_BETWEEN_SAVES or tokens == holding.saved:
            return
        if (slot := tier.hold(request.id, block, self._digest(request, tokens), batch=1)) is not None:
            tier.pool.release(slot, self._worth(request, tokens))
            if holding.is_saved_passing:
                tier.pool.outdate(self._digest(request, holding.saved))
            holding.saved, holding.is_saved_passing = tokens, tokens == holding.latest

    def _worth(self, request: Request, tokens: int) -> Worth:
        is_guess = tokens in self._holdings[request.id].guesses and tokens not in self._landmarks(request)
        return Worth.GUESSED if is_guess else Worth.KEPT

    def _release_source(self, holding: _Holding) -> None:
        if holding.source is not None:
            self.pool.release(holding.source, None)
            holding.source = None

    def _add_pending(self, holding: _Holding, tokens: int, block: int) -> int:
        self._snapshots_left -= 1
        holding.pending[tokens] = block
        return block

    def _release_pending(self, holding: _Holding, tokens: int, worth: Worth) -> None:
        self.pool.release(holding.pending.pop(tokens), worth)
        self._snapshots_left += 1

    def _source(self, request: Request, cached_tokens: int) -> int | None:
        return None if cached_tokens in (0, request.swapped) else self._snapshot(request, cached_tokens)

    def _snapshot(self, request: Request, tokens: int) -> int | None:
        return self._find(request, tokens // self._block_size - 1)

    def _digest(self, request: Request, tokens: int) -> bytes:
        return request.digest(tokens // self._block_size - 1, self._block_size)

    def _landmarks(self, request: Request) -> tuple[int, int]:
        return self._next_turn(request), request.shared

    def _guesses(self, request: Request) -> tuple[int, ...]:
        """The first stop token of a chat ends its system prompt."""
        ends = (at for at, token in enumerate(request.tokens) if token in request.stop_tokens)
        places = [*islice(ends, 1), *(request.prompt_length - distance for distance in _GUESSED_DISTANCES)]
        return tuple(self._aligned(at) for at in places if 0 < at < request.prompt_length)
