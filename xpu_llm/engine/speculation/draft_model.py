"""Drafts with a small model, which has a cache of its own and reads a request only when drafts may pay."""

import math
import time
from bisect import bisect
from collections.abc import Sequence

from xpu_llm.engine.core import StepRunner
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.drafts import Draft, DraftBudget
from xpu_llm.ipc.messages import Token, WorkerConfig
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import make_group, shared_prefix
from xpu_llm.scheduler.step_plan import Row, StepPlan, Swaps

_GRADE_BOUNDS = [math.log(probability) for probability in (0.2, 0.4, 0.6, 0.8, 0.95)]


class DraftModel:
    # A grade is for the probability that the small model gives its own draft token.
    priors: Sequence[float] = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)

    def __init__(self, config: WorkerConfig, runner: StepRunner, vocab_size: int) -> None:
        """`vocab_size` is the large model's. The two may be padded differently."""
        self._limits, self._runner, self._vocab_size = config.limits, runner, vocab_size
        self._groups = [make_group(cache, config.limits, config.reuse_prefixes) for cache in runner.caches]
        self._costs = StepCosts()
        # Each shares its request's tokens, and counts those that the small model has computed.
        self._shadows: dict[int, Request] = {}
        self._drafted: dict[int, list[int]] = {}  # the tokens that follow them in its cache

    def fill(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        context = self._limits.max_model_len
        going_on = [draft for draft in drafts if len(draft.request.tokens) + draft.most <= context]
        if not (going_on := self._worth_a_step(going_on, drafts, budget)):
            self._costs.skip()
        while going_on:
            rows = self._rows(going_on)
            if not rows:
                return
            started = time.perf_counter()
            plan = StepPlan(tuple(rows.values()), (Swaps(),) * len(self._groups))
            going_on = [draft for draft in going_on if draft.request.id in rows]
            tokens = self._runner.start(plan, {}, _logits_requests(going_on, plan))()
            self._costs.add(plan.tokens, time.perf_counter() - started)
            budget.drafting_seconds += self._costs.seconds(len(rows))
            going_on = self._worth_a_step(self._commit(going_on, plan, tokens), drafts, budget)

    def drop(self, request_id: int) -> None:
        self._drafted.pop(request_id, None)
        if (shadow := self._shadows.pop(request_id, None)) is not None:
            for group in self._groups:
                group.release(shadow)

    def _worth_a_step(
        self, going_on: list[Draft], drafts: Sequence[Draft], budget: DraftBudget
    ) -> list[Draft]:
        rate = budget.best(drafts)[1]
        least = rate * (budget.costs.seconds_per_token + self._costs.seconds_per_token)
        gains = [(draft, draft.chance * draft.acceptance.mean_chance - least) for draft in going_on]
        paying = [(draft, gain) for draft, gain in gains if gain > 0 and len(draft.tokens) < draft.most]
        fixed_seconds = self._costs.seconds(len(paying)) - len(paying) * self._costs.seconds_per_token
        is_worth = sum(gain for _, gain in paying) > rate * fixed_seconds
        return [draft for draft, _ in paying] if is_worth else []

    def _rows(self, drafts: list[Draft]) -> dict[int, Row]:
        """A long prompt is read over several steps of the large model, so that no stream pauses for long."""
        rows, budget = {}, self._limits.max_num_batched_tokens
        for draft in drafts:
            if not budget or (shadow := self._shadow(draft, drafts)) is None:
                continue
            known = len(shadow.tokens) + len(draft.tokens)
            start = known - 1 if draft.tokens else shadow.computed
            end = min(known, start + budget)
            if all(group.grow(shadow, end) for group in self._groups):
                token_ids = tuple(draft.tokens[-1:] or shadow.tokens[start:end])
                blocks = tuple(group.plan_row(shadow, start, end) for group in self._groups)
                rows[shadow.id] = Row(shadow.id, start, end, token_ids, blocks, range(0), end == known)
                budget -= end - start
            elif not draft.tokens:
                self.drop(shadow.id)  # others may need its blocks
        return rows

    def _shadow(self, draft: Draft, drafts: list[Draft]) -> Request | None:
        if (shadow := self._shadows.get(draft.request.id)) is None:
            return self._admit(draft.request, keep={other.request.id for other in drafts})
        if not draft.tokens:
            for draft_token in self._drafted.pop(shadow.id, ()):
                if shadow.computed >= shadow.reusable or draft_token != shadow.tokens[shadow.computed]:
                    break
                shadow.computed += 1
            for group in self._groups:
                group.commit(shadow)
        return shadow

    def _admit(self, request: Request, keep: set[int]) -> Request | None:
        shadow = Request(request.id, request.tokens, request.max_tokens, cache_salt=request.cache_salt)
        cached = shared_prefix(self._groups, shadow)[0]
        if not all(group.can_admit(shadow, cached) for group in self._groups):
            for other in self._shadows.keys() - keep:
                self.drop(other)
            return None
        for group in self._groups:
            group.admit(shadow, cached)
        shadow.computed, self._shadows[shadow.id] = cached, shadow
        return shadow

    def _commit(self, drafts: list[Draft], plan: StepPlan, tokens: list[Token]) -> list[Draft]:
        """Returns the drafts that have got a token."""
        grown, sampled = [], iter(tokens)
        for draft, row in zip(drafts, plan.rows, strict=True):
            if draft.tokens:
                self._drafted[row.request_id] = list(draft.tokens)
            else:
                self._shadows[row.request_id].computed = row.end
            if row.samples and 0 <= (token := next(sampled)).id < self._vocab_size:
                draft.add(token.id, bisect(_GRADE_BOUNDS, token.logprob or 0))
                grown.append(draft)
        return grown


def _logits_requests(drafts: list[Draft], plan: StepPlan) -> list[LogitsRequest]:
    """With the request's own seed, so that the two models draw alike where they agree."""
    logits_requests, step_tokens = [], 0
    for draft, row in zip(drafts, plan.rows, strict=True):
        step_tokens += row.length
        if row.samples:
            logits_requests.append(LogitsRequest(step_tokens - 1, 0, None, draft.sampling, row.end))
    return logits_requests
