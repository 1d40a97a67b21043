"""Hands out one token budget per step: to running requests first, then to waiting ones in order.

There are no phases. A request has known tokens and computed tokens, and a step closes the gap as
far as the budget goes; chunked prefill, prefix reuse and recomputation are all cases of that.

A client's request may have many choices. Only its oldest open one has normal priority. The others use the
places, blocks and tokens that nobody else wants, and are preempted for any request of normal priority.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import attrgetter

from msgspec.structs import replace

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.scheduler.cache_group import CacheGroup
from xpu_llm.scheduler.paged_group import PagedGroup
from xpu_llm.scheduler.request import FinishReason, Request
from xpu_llm.scheduler.second_tier import SecondTier
from xpu_llm.scheduler.state_group import StateGroup
from xpu_llm.scheduler.step_plan import Blocks, Row, StepPlan, Swaps

_NOTHING = range(0)


def make_group(
    cache: Cache,
    limits: Limits,
    reuse_prefixes: bool,
    swap_blocks: int = 0,
    saved: Sequence[bytes | None] = (),
) -> CacheGroup:
    """`saved` has the digest of each slot of the second tier."""
    group = (
        PagedGroup(cache, limits, reuse_prefixes, swap_blocks)
        if isinstance(cache, PagedCache)
        else StateGroup(cache, limits, reuse_prefixes, swap_blocks)
    )
    group.second_tier = SecondTier(saved) if saved and reuse_prefixes else None
    return group


def kept_tokens(groups: Sequence[CacheGroup], request: Request, accepted: int) -> int:
    """A model has one group at most that cannot be cut back to any length."""
    return min([group.kept_tokens(request, accepted) for group in groups], default=accepted)


def shared_prefix(groups: Sequence[CacheGroup], request: Request) -> tuple[int, int]:
    """The leading tokens from which a waiting request can go on, and those that any group has cached."""
    offers = [group.cached_tokens(request, request.reusable) for group in groups]
    shared = max(offers)
    # A snapshot or a window serves only certain lengths, so go down to one that suits every group.
    while (cached := request.outside_spans(min(offers))) < max(offers):
        offers = [group.cached_tokens(request, cached) for group in groups]
    return cached, shared


class Scheduler:
    def __init__(
        self, groups: Sequence[CacheGroup], limits: Limits, short_context: int | None = None
    ) -> None:
        """A request that grows beyond `short_context` is computed anew, as longrope asks."""
        self.groups = groups
        self._second_tiers = [group.second_tier for group in groups if group.second_tier is not None]
        self._max_step_tokens = limits.max_num_batched_tokens
        self._max_running = limits.sequences_per_step
        self._stages = limits.parallel.pipeline
        self._short_context = short_context
        self._waiting: deque[Request] = deque()
        self._waiting_low: deque[Request] = deque()
        self._running: list[Request] = []  # by priority, then oldest first
        self._choices: dict[int, list[Request]] = {}  # by parent, oldest first
        self.requests: dict[int, Request] = {}
        self.preemptions = 0

    @property
    def running_count(self) -> int:
        return len(self._running)

    def next_in_line(self) -> Iterator[Request]:
        """The waiting requests for which a place is free, or would be given up."""
        free = self._max_running - len(self._running)
        normal = islice(self._waiting, self._max_running - self._normal_count())
        return chain(normal, islice(self._waiting_low, max(0, free - len(self._waiting))))

    def add(self, request: Request) -> None:
        """The request, at its full length, must fit in the cache when it is alone."""
        if request.id in self.requests:
            raise ValueError(f"request {request.id} is open already")
        self.requests[request.id] = request
        self._restart_if_long(request)
        if request.parent is not None:
            request.is_low_priority = request.parent in self._choices
            self._choices.setdefault(request.parent, []).append(request)
        self._queue_of(request).append(request)

    def remove(self, request_id: int) -> None:
        """Ends a request, at any time. One that has ended already is no error."""
        if (request := self.requests.pop(request_id, None)) is not None:
            (self._running if request in self._running else self._queue_of(request)).remove(request)
            for group in self.groups:
                group.release(request)
            if request.parent is not None:
                self._choices[request.parent].remove(request)
                self._promote_oldest(request.parent)

    def plan_ahead(self, in_flight: StepPlan) -> list[Row]:
        """While a step runs: the rows of the next one that continue from the tokens it will choose.

        They promise nothing but a block, so any may be dropped. Preempting and admitting wait for
        `schedule`, when the step has ended and it is known who has finished and who has arrived.
        """
        rows: list[Row] = []
        for row in in_flight.rows:
            request = self.requests.get(row.request_id)
            if request is None or (row.samples and request.tokens_left == 1):
                continue
            if request.is_low_priority:  # an arrival may need its place
                break
            if not row.samples or row.end == self._short_context or not self._grow(request, row.end + 1):
                break
            blocks = self._blocks(request, row.end, row.end + 1)
            rows.append(Row(request.id, row.end, row.end + 1, (), blocks, _NOTHING, True, request.is_long))
        return rows

    def schedule(self, ahead: Sequence[Row] = (), in_flight: Collection[int] = ()) -> StepPlan:
        """Plans the next step. It must run: rows count on each other's blocks.

        In a pipeline, earlier steps may still run. Their requests are `in_flight`, and are left out;
        nothing is preempted meanwhile, so the plan may be empty.
        """
        rows = [row for row in ahead if row.request_id in self.requests]  # a prefix of the running
        # Each stage should have a step to work on.
        most_rows = ceil_div(min(len(self.requests), self._max_running), self._stages)
        if not in_flight:
            self._add_decoding_rows(rows, most_rows)
        budget, place = self._max_step_tokens - len(rows), len(rows)
        preemptions = self.preemptions
        while budget > 0 and len(rows) < most_rows:
            if place == len(self._running):
                # Nothing is admitted right after a preemption: there is no room to spare.
                if self.preemptions > preemptions or not self._admit_next():
                    break
            elif self._running[place].is_low_priority and not self._make_way(place, in_flight):
                break
            request = self._running[place]
            if request.id in in_flight:
                place += 1
            elif (
                end := request.outside_spans(min(len(request.tokens), request.computed + budget))
            ) == request.computed:
                break
            elif self._grow(request, end):
                rows.append(self._row(request, end))
                budget, place = budget - rows[-1].length, place + 1
            elif in_flight:
                break
            else:
                self._preempt_newest()
        return StepPlan(tuple(rows), self._take_swaps() if rows else ())

    def spare_tokens(self, plan: StepPlan) -> int:
        return self._max_step_tokens - plan.tokens

    def most_drafts(self, request: Request) -> int:
        """So many draft tokens may follow its known tokens. The token after the last comes with them."""
        most = request.tokens_left - 1 if self._takes_drafts(request) else 0
        if self._short_context and not request.is_long:
            return min(most, self._short_context - len(request.tokens))
        return most

    def with_drafts(self, plan: StepPlan, drafts: Mapping[int, Sequence[int]]) -> StepPlan:
        """Appends draft tokens to the sampling rows of a new plan, where there are blocks for them."""
        rows, left = list(plan.rows), len(drafts)
        for place, row in enumerate(rows):
            if not (tokens := drafts.get(row.request_id)):
                continue
            request, end = self.requests[row.request_id], row.end + len(tokens)
            if self._takes_drafts(request) and self._grow(request, end):
                pairs = zip(self.groups, row.blocks, strict=True)
                blocks = tuple([group.plan_drafts(request, own, row.end, end, left) for group, own in pairs])
                token_ids, request.settled = (*row.token_ids, *tokens), 0
                rows[place] = replace(row, end=end, token_ids=token_ids, blocks=blocks, drafts=len(tokens))
            left -= 1
        return StepPlan(tuple(rows), plan.swaps)

    def row_for_mtp(self, request: Request, position: int, token: int) -> Row | None:
        """For a step of the MTP head, which keeps its keys in the request's blocks."""
        if not self._grow(request, position + 1):
            return None
        blocks = tuple([group.blocks_for_mtp(request) for group in self.groups])
        return Row(request.id, position, position + 1, (token,), blocks, _NOTHING, True, request.is_long)

    def allow_saves(self, is_allowed: bool) -> None:
        for tier in self._second_tiers:
            tier.takes_more = is_allowed

    def commit(self, plan: StepPlan, tokens: Mapping[int, Sequence[int]]) -> dict[int, FinishReason]:
        """Records a step and the tokens that it chose. Returns the requests that this ended.

        All but the last of a row's tokens equal its drafts, and none but the last is a stop token.
        """
        finished: dict[int, FinishReason] = {}
        for row in plan.rows:
            if (request := self.requests.get(row.request_id)) is None:
                continue
            reason: FinishReason | None = None
            for token in tokens.get(row.request_id, ()):
                reason = request.extend(token)
            request.computed = (
                kept_tokens(self.groups, request, len(request.tokens) - 1) if row.drafts else row.end
            )
            if reason or request.computed >= request.settled:
                for group in self.groups:
                    group.commit(request)
            if row.scored:
                request.scored += len(row.scored)
            if request.max_tokens == 0 and row.end == request.prompt_length:
                reason = "length"
            if reason is not None:
                finished[request.id] = reason
                self.remove(request.id)
            elif self._short_context:
                self._restart_if_long(request)
        return finished

    def _take_swaps(self) -> tuple[Swaps, ...]:
        """A prefix needs every cache, so they save together."""
        if any(tier.is_due for tier in self._second_tiers):
            for tier in self._second_tiers:
                tier.is_due = True
        return tuple([group.take_swaps() for group in self.groups])

    def _add_decoding_rows(self, rows: list[Row], most_rows: int) -> None:
        """What `schedule` would do for the leading requests that only decode. Most rows are such."""
        for request in self._running[len(rows) : most_rows]:
            start, tokens = request.computed, request.tokens
            if (end := len(tokens)) != start + 1 or start < request.prompt_length:
                return
            if request.is_low_priority and self._waiting:
                return
            if end >= request.settled:
                if not self._grow(request, end):
                    return
                self._blocks(request, start, end)
            rows.append(
                Row(request.id, start, end, (tokens[start],), request.blocks, _NOTHING, True, request.is_long)
            )

    def _restart_if_long(self, request: Request) -> None:
        if self._short_context and len(request.tokens) > self._short_context and not request.is_long:
            for group in self.groups:
                group.release(request)
            request.become_long()

    def _queue_of(self, request: Request) -> deque[Request]:
        return self._waiting_low if request.is_low_priority else self._waiting

    def _normal_count(self) -> int:
        """Of the running requests."""
        return bisect_left(self._running, True, key=attrgetter("is_low_priority"))

    def _promote_oldest(self, parent: int) -> None:
        if not self._choices[parent]:
            del self._choices[parent]
        elif (oldest := self._choices[parent][0]).is_low_priority:
            if oldest in self._running:
                self._running.remove(oldest)
                self._running.insert(self._normal_count(), oldest)
            else:
                self._waiting_low.remove(oldest)
                self._waiting.append(oldest)
            oldest.is_low_priority = False

    def _next_ready(self) -> Request | None:
        return next((request for request in self.next_in_line() if not request.is_held), None)

    def _make_way(self, place: int, in_flight: Collection[int]) -> bool:
        """Lets a waiting request in before the low-priority one at `place`. False: the plan ends here."""
        if not self._waiting or (request := self._next_ready()) is None or request.is_low_priority:
            return True
        while not (len(self._running) < self._max_running and self._admit(request, place)):
            if place == len(self._running) or self._running[-1].id in in_flight:
                return False
            self._preempt_newest()
        return True

    def _admit_next(self) -> bool:
        return (request := self._next_ready()) is not None and self._admit(request, len(self._running))

    def _admit(self, request: Request, place: int) -> bool:
        cached, shared = shared_prefix(self.groups, request)
        cached = max(cached, request.swapped)
        if not all(group.can_admit(request, cached) for group in self.groups):
            return False
        for group in self.groups:
            group.admit(request, cached)
        request.computed, request.shared, request.swapped, request.settled = cached, shared, 0, 0
        if request.reused is None:
            request.reused = cached
        self._queue_of(request).remove(request)
        self._running.insert(place, request)
        return True

    def _preempt_newest(self) -> None:
        """The oldest request is never preempted for another, so every request ends."""
        request = self._running.pop()
        # One of low priority may go after an admission, whose swapped blocks it would then overwrite.
        swaps = not request.is_low_priority and all(group.can_swap(request) for group in self.groups)
        for group in self.groups:
            (group.swap_out if swaps else group.release)(request)
        request.computed, request.swapped = 0, request.computed if swaps else 0
        self._queue_of(request).appendleft(request)
        self.preemptions += 1

    def _takes_drafts(self, request: Request) -> bool:
        return all(group.takes_drafts(request) for group in self.groups)

    def _grow(self, request: Request, tokens: int) -> bool:
        return all(group.grow(request, tokens) for group in self.groups)

    def _row(self, request: Request, end: int) -> Row:
        return Row(
            request_id=request.id,
            start=request.computed,
            end=end,
            token_ids=tuple(request.tokens[request.computed : end]),
            blocks=self._blocks(request, request.computed, end),
            scored=range(request.unscored.start, min(request.unscored.stop, end)),
            samples=end == len(request.tokens) and request.max_tokens > 0,
            is_long=request.is_long,
        )

    def _blocks(self, request: Request, start: int, end: int) -> tuple[Blocks, ...]:
        request.blocks = tuple([group.plan_row(request, start, end) for group in self.groups])
        request.settled = min([group.settled_until(request) for group in self.groups])
        return request.blocks
