"""Keys and values in blocks: for every token of a request, or for those within a window."""

from dataclasses import dataclass, field

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.caches import PagedCache
from xpu_llm.scheduler.block_pool import BlockPool, Worth
from xpu_llm.scheduler.cache_group import TEMPLATE_TOKENS, CacheGroup
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.step_plan import Blocks, BlockTable

_TOKENS_BETWEEN_SAVES = 128


@dataclass(slots=True)
class _Holding:
    table: BlockTable = ()  # rows share it until it grows
    first: int = 0  # the entries before it have left the window, and are not held
    published: int = 0
    saved: int = 0
    slots: dict[int, int] = field(default_factory=dict)  # in the second tier, by their place in the table


class PagedGroup(CacheGroup):
    def __init__(self, cache: PagedCache, limits: Limits, reuse_prefixes: bool, swap_blocks: int = 0) -> None:
        super().__init__(BlockPool(cache.blocks), limits.block_size, reuse_prefixes, swap_blocks)
        self._window = cache.window
        # A window and a step, neither of which need start where a block does.
        self._most_held = self._blocks_for((cache.window or 0) + limits.max_num_batched_tokens - 2) + 1
        self._holdings: dict[int, _Holding] = {}

    def cached_tokens(self, request: Request, most: int) -> int:
        found, unbroken_since = 0, 0
        for index in range(most // self._block_size):
            if not self._is_cached(request, index):
                if self._window is None:
                    break
                unbroken_since = index + 1
            elif unbroken_since <= self._first_needed(end := (index + 1) * self._block_size):
                found = end
        return found

    def can_admit(self, request: Request, cached_tokens: int) -> bool:
        needed = self._blocks_for(len(request.tokens)) - self._first_needed(cached_tokens)
        found = self._found(request, cached_tokens).values()
        if self._window is not None:
            needed = min(needed, self._most_held)
        return needed - sum(not self.pool.is_free(block) for block in found) <= self.pool.free_count

    def admit(self, request: Request, cached_tokens: int) -> None:
        first, found = self._first_needed(cached_tokens), self._found(request, cached_tokens)
        for block in found.values():
            self.pool.share(block)
        table = [0] * first
        for index in range(first, self._blocks_for(cached_tokens)):
            table.append(found[index] if index in found else self.pool.take())
            if index in found:
                continue
            if cached_tokens == request.swapped:
                self._back.append((self._swapped[request.id][index - first], table[-1]))
            else:
                self._load(request.digest(index, self._block_size), table[-1])
        self._holdings[request.id] = _Holding(tuple(table), first, published=first)
        self._release_swapped(request)

    def grow(self, request: Request, tokens: int) -> bool:
        """Without a window it takes the blocks of all known tokens at once."""
        if (holding := self._holdings.get(request.id)) is None:
            holding = self._holdings[request.id] = _Holding()
        blocks = self._blocks_for(tokens if self._window else max(tokens, len(request.tokens)))
        if (missing := blocks - len(holding.table)) > self.pool.free_count:
            return False
        holding.table += tuple([self.pool.take() for _ in range(missing)])
        return True

    def plan_row(self, request: Request, start: int, end: int) -> BlockTable:
        # Published before they are filled: each layer stores the whole step's keys before any row
        # attends, so requests that arrive together share their prefix within one step.
        holding = self._holdings[request.id]
        self._publish(request, holding, min(end, len(request.tokens)))
        return holding.table

    def plan_drafts(self, request: Request, row: Blocks, start: int, end: int, rows_left: int) -> BlockTable:
        """The keys of rejected drafts are simply overwritten."""
        return self._holdings[request.id].table

    def blocks_for_mtp(self, request: Request) -> BlockTable:
        return self._holdings[request.id].table

    def commit(self, request: Request) -> None:
        holding = self._holdings[request.id]
        # With tokens that were not known when it was planned.
        self._publish(request, holding, request.computed)
        self._save(request, holding)
        while holding.first < self._first_needed(request.computed):
            self._release(request, holding, holding.first, Worth.OUTDATED)
            holding.first += 1

    def settled_until(self, request: Request) -> int:
        holding, size = self._holdings[request.id], self._block_size
        # A reply's full block is published with the next, or at its end.
        until = len(holding.table) * size + 1
        if self.second_tier is not None:
            until = min(until, self._aligned(request.computed) + size)
        return min(until, (holding.first + 1) * size + self._window - 1) if self._window else until

    def held_blocks(self, request: Request) -> BlockTable:
        holding = self._holdings.get(request.id, _Holding())
        return holding.table[holding.first : self._blocks_for(request.computed)]

    def _release_held(self, request: Request) -> None:
        holding = self._holdings.pop(request.id, _Holding())
        # The end goes first: a block is of no use once one before it is gone.
        for index in reversed(range(holding.first, len(holding.table))):
            self._release(request, holding, index, Worth.KEPT)

    def _release(self, request: Request, holding: _Holding, index: int, worth: Worth) -> None:
        self.pool.release(block := holding.table[index], worth)
        if (tier := self.second_tier) is not None:
            tier.note_release(block)
            if (slot := holding.slots.pop(index, None)) is not None:
                turn = self._next_turn(request)
                serves_next_turn = self._first_needed(turn) <= index < turn // self._block_size
                tier.pool.release(slot, Worth.KEPT if serves_next_turn else worth)

    def _save(self, request: Request, holding: _Holding) -> None:
        """A running request holds its slots, or a long one would evict its own beginning."""
        if (tier := self.second_tier) is None:
            return
        size = self._block_size
        needed = self._first_needed(request.computed - TEMPLATE_TOKENS - size)
        for index in range(max(holding.saved, holding.first, needed), request.computed // size):
            ends_prompt = index + 1 == request.prompt_length // size
            digest, batch = request.digest(index, size), 1 if ends_prompt else _TOKENS_BETWEEN_SAVES // size
            if (slot := tier.hold(request.id, holding.table[index], digest, batch)) is None:
                return
            holding.slots[index], holding.saved = slot, index + 1

    def _publish(self, request: Request, holding: _Holding, tokens: int) -> None:
        while (index := holding.published) < tokens // self._block_size:
            if self._reuse_prefixes:
                self.pool.publish(holding.table[index], request.digest(index, self._block_size))
            holding.published += 1

    def _found(self, request: Request, tokens: int) -> dict[int, int]:
        """The published blocks that going on from so many tokens needs, by their place in the table."""
        indices = range(self._first_needed(tokens), tokens // self._block_size)
        return {index: block for index in indices if (block := self._find(request, index)) is not None}

    def _first_needed(self, position: int) -> int:
        """The first block that the token at a position attends to."""
        return max(0, position + 1 - self._window) // self._block_size if self._window else 0

    def _blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self._block_size)
