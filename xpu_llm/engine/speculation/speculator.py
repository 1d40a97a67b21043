"""Puts into each step the draft tokens that raise its tokens a second, and learns from the result."""

import time
from collections.abc import Mapping, Sequence

from xpu_llm.engine.grammar import Grammar
from xpu_llm.engine.speculation.alignment import Alignment
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.drafts import Acceptance, Draft, DraftBudget
from xpu_llm.engine.speculation.forced import add_forced
from xpu_llm.engine.speculation.lookup import add_looked_up
from xpu_llm.engine.speculation.model_drafter import ModelDrafter
from xpu_llm.ipc.messages import Counts, EngineRequest
from xpu_llm.scheduler.scheduler import Scheduler
from xpu_llm.scheduler.step_plan import Row, StepPlan
from xpu_llm.spec.speculation import Speculation

_HOPELESS = 0.95  # a step that asks more of a draft is too full to be worth a search
# Searching for many requests can take as long as a GPU's step. It gets this share, and what drafts save.
_SHARE_FOR_SEARCHING = 0.01
_MOST_CREDIT_STEPS = 20


class Speculator:
    def __init__(self, scheduler: Scheduler, settings: Speculation, drafter: ModelDrafter | None) -> None:
        self.counts = Counts()
        self._scheduler, self._settings, self._drafter = scheduler, settings, drafter
        self._costs = StepCosts()
        self._credit_steps: float = _MOST_CREDIT_STEPS
        self._learned: dict[int, tuple[Acceptance, Alignment]] = {}  # by request
        self._open: dict[int, Draft] = {}  # until their steps end

    def with_drafts(
        self, plan: StepPlan, requests: Mapping[int, EngineRequest], grammars: Mapping[int, Grammar]
    ) -> StepPlan:
        scheduler, sampling = self._scheduler, [row for row in plan.rows if row.samples]
        if not (sampling and self._costs.seconds_per_token and self._credit_steps > 0):
            return plan
        budget = DraftBudget(self._costs, plan.tokens, len(sampling), scheduler.spare_tokens(plan))
        if budget.least_chance > _HOPELESS:
            return plan
        started = time.thread_time()
        drafts = [draft for row in sampling if (draft := self._empty_draft(row, requests, grammars, budget))]
        if self._drafter is not None:
            # What costs no step goes first, if it is surer than the drafter.
            for draft in drafts:
                self._extend(draft, budget, draft.acceptance.model.mean_chance)
            paused = time.thread_time()
            self._drafter.fill(drafts, budget)
            started += time.thread_time() - paused
        for draft in drafts:
            self._extend(draft, budget)
        if drafts := [draft for draft in drafts if draft.tokens]:
            self._open |= {draft.request.id: draft for draft in drafts}
            pairs = zip(drafts, budget.best(drafts)[0], strict=True)
            plan = scheduler.with_drafts(
                plan, {d.request.id: d.tokens[:count] for d, count in pairs if count}
            )
        spent_steps = (time.thread_time() - started) / self._costs.seconds(budget.tokens)
        self._credit_steps = max(-1, self._credit_steps - spent_steps)
        return plan

    def learn(self, plan: StepPlan, chosen: Mapping[int, Sequence[int]], seconds: float | None) -> None:
        """A step that also copied blocks or encoded images has no `seconds`."""
        if seconds is not None:
            self._costs.add(plan.tokens, seconds)
        saved_steps = 0.0
        for row in plan.rows:
            tokens = chosen.get(row.request_id, ())
            if row.drafts and tokens:
                self.counts += Counts(drafts=1, drafted_tokens=row.drafts, accepted_tokens=len(tokens) - 1)
                saved_steps += (len(tokens) - 1) / len(plan.rows)
            # The first draft token that was left out of the step is judged too, at no cost.
            if (draft := self._open.pop(row.request_id, None)) is not None:
                for draft_token, (stats, grade), token in zip(
                    draft.tokens, draft.grades, tokens, strict=False
                ):
                    stats.add(grade, draft_token == token)
        self._credit_steps = min(self._credit_steps + _SHARE_FOR_SEARCHING + saved_steps, _MOST_CREDIT_STEPS)
        if self._drafter is not None:
            self._drafter.follow(plan, chosen)

    def drop(self, request_id: int) -> None:
        self._learned.pop(request_id, None)
        self._open.pop(request_id, None)
        if self._drafter is not None:
            self._drafter.drop(request_id)

    def _empty_draft(
        self,
        row: Row,
        requests: Mapping[int, EngineRequest],
        grammars: Mapping[int, Grammar],
        budget: DraftBudget,
    ) -> Draft | None:
        request = self._scheduler.requests[row.request_id]
        most = min(self._settings.most_drafts, budget.spare_tokens, self._scheduler.most_drafts(request))
        if most <= 0 or row.end == request.prompt_length:  # the first token should not wait for drafts
            return None
        if request.id not in self._learned:
            self._learned[request.id] = Acceptance(), Alignment()
        acceptance, alignment = self._learned[request.id]
        acceptance.fade()
        return Draft(request, requests[request.id], acceptance, most, grammars.get(request.id), alignment)

    def _extend(self, draft: Draft, budget: DraftBudget, least_first: float = 0) -> None:
        """By forced and looked-up tokens in turn. An empty draft starts only above `least_first`."""
        length = None
        while length != len(draft.tokens):
            length = len(draft.tokens)
            add_forced(draft, budget.least_chance, least_first)
            if self._settings.looks_up:
                add_looked_up(draft, self._settings, budget.least_chance, least_first)
            if draft.grammar is None:
                return
