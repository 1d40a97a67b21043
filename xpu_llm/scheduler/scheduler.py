"""Hands out one token budget per step: to running requests first, then to waiting ones in order.

There are no phases. A request has known tokens and computed tokens, and a step closes the gap as
far as the budget goes; chunked prefill, prefix reuse and recomputation are all cases of that.
"""

from collections import deque
from collections.abc import Mapping, Sequence

from xpu_llm.scheduler.cache_group import FullAttentionGroup
from xpu_llm.scheduler.request import FinishReason, Request
from xpu_llm.scheduler.step_plan import Row, StepPlan


class Scheduler:
    def __init__(self, groups: Sequence[FullAttentionGroup], max_step_tokens: int, max_running: int) -> None:
        self._groups = groups
        self._max_step_tokens = max_step_tokens
        self._max_running = max_running
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []  # oldest first
        self.requests: dict[int, Request] = {}
        self.preemptions = 0

    def add(self, request: Request) -> None:
        """The request, at its full length, must fit in the cache when it is alone."""
        if request.id in self.requests:
            raise ValueError(f"request {request.id} is open already")
        self.requests[request.id] = request
        self._waiting.append(request)

    def remove(self, request_id: int) -> None:
        """Ends a request, at any time. One that has ended already is no error."""
        if (request := self.requests.pop(request_id, None)) is not None:
            (self._running if request in self._running else self._waiting).remove(request)
            for group in self._groups:
                group.release(request)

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
            if not (row.samples and all(group.grow(request, row.end + 1) for group in self._groups)):
                break
            rows.append(Row(request.id, row.end, (), self._tables(request), range(0), samples=True))
        return rows

    def schedule(self, ahead: Sequence[Row] = ()) -> StepPlan:
        """Plans the step after the last committed one. It must run: rows count on each other's blocks."""
        rows = [row for row in ahead if row.request_id in self.requests]  # a prefix of the running
        budget = self._max_step_tokens - len(rows)
        preemptions = self.preemptions
        while budget > 0:
            # Nothing is admitted right after a preemption: there is no room to spare.
            if len(rows) == len(self._running) and (self.preemptions > preemptions or not self._admit_next()):
                break
            request = self._running[len(rows)]
            if all(group.grow(request, len(request.tokens)) for group in self._groups):
                rows.append(self._row(request, budget))
                budget -= rows[-1].length
            else:
                self._preempt_newest()
        return StepPlan(tuple(rows), tuple(group.take_swaps() for group in self._groups))

    def commit(self, plan: StepPlan, tokens: Mapping[int, Sequence[int]]) -> dict[int, FinishReason]:
        """Records a step and the tokens that it chose. Returns the requests that this ended."""
        finished: dict[int, FinishReason] = {}
        for row in plan.rows:
            if (request := self.requests.get(row.request_id)) is None:
                continue
            request.computed = row.end
            if not row.token_ids:  # its token was not known when it was planned
                self._publish(request, row.end)
            request.scored += len(row.scored)
            reason: FinishReason | None = None
            if request.max_tokens == 0 and row.end == request.prompt_length:
                reason = "length"
            for token in tokens.get(request.id, ()):
                reason = reason or request.extend(token)
            if reason is not None:
                finished[request.id] = reason
                self.remove(request.id)
        return finished

    def _admit_next(self) -> bool:
        if not self._waiting or len(self._running) == self._max_running:
            return False
        request = self._waiting[0]
        cached = min(group.cached_tokens(request) for group in self._groups)
        if not all(group.can_admit(request, cached) for group in self._groups):
            return False
        for group in self._groups:
            group.admit(request, cached)
        request.computed = cached
        if request.reused is None:
            request.reused = cached
        self._running.append(self._waiting.popleft())
        return True

    def _preempt_newest(self) -> None:
        """The oldest request is never preempted for another, so every request ends."""
        request = self._running.pop()
        for group in self._groups:
            group.preempt(request)
        request.computed = 0
        self._waiting.appendleft(request)
        self.preemptions += 1

    def _row(self, request: Request, budget: int) -> Row:
        start, end = request.computed, min(len(request.tokens), request.computed + budget)
        # Published before they are filled: each layer stores the whole step's keys before any row
        # attends, so requests that arrive together share their prefix within one step.
        self._publish(request, end)
        return Row(
            request_id=request.id,
            start=start,
            token_ids=tuple(request.tokens[start:end]),
            block_tables=self._tables(request),
            scored=range(request.unscored.start, min(request.unscored.stop, end)),
            samples=end == len(request.tokens) and request.max_tokens > 0,
        )

    def _tables(self, request: Request) -> tuple[tuple[int, ...], ...]:
        return tuple(group.table(request) for group in self._groups)

    def _publish(self, request: Request, tokens: int) -> None:
        for group in self._groups:
            group.publish(request, tokens)
