"""Puts into each step the draft tokens that raise its tokens a second, and learns from the result."""

from collections.abc import Mapping, Sequence

from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.drafts import AcceptanceStats, Draft, DraftBudget, Drafter
from xpu_llm.ipc.messages import Counts, EngineRequest
from xpu_llm.scheduler.scheduler import Scheduler
from xpu_llm.scheduler.step_plan import StepPlan

_HOPELESS = 0.95  # a step that asks more of a draft is too full to be worth a search


class Speculator:
    def __init__(self, scheduler: Scheduler, drafter: Drafter, most_drafts: int) -> None:
        self.counts = Counts()
        self._scheduler, self._drafter, self._most_drafts = scheduler, drafter, most_drafts
        self._costs = StepCosts()
        self._acceptance: dict[int, AcceptanceStats] = {}
        self._open: dict[int, Draft] = {}  # until their steps end

    def with_drafts(self, plan: StepPlan, requests: Mapping[int, EngineRequest]) -> StepPlan:
        scheduler, sampling = self._scheduler, [row for row in plan.rows if row.samples]
        if not (sampling and self._costs.seconds_per_token):
            return plan
        budget = DraftBudget(self._costs, plan.tokens, len(sampling), scheduler.spare_tokens(plan))
        if budget.least_chance > _HOPELESS:
            return plan
        drafts = []
        for row in sampling:
            request, engine_request = scheduler.requests[row.request_id], requests[row.request_id]
            most = min(self._most_drafts, budget.spare_tokens, scheduler.most_drafts(request))
            # The first token should not wait for a drafter. A grammar's masks come one token at a time.
            if most > 0 and row.end > request.prompt_length and engine_request.grammar is None:
                if (acceptance := self._acceptance.get(request.id)) is None:
                    acceptance = self._acceptance[request.id] = AcceptanceStats(self._drafter.priors)
                acceptance.fade()
                drafts.append(Draft(request, engine_request.sampling, acceptance, most))
        self._drafter.fill(drafts, budget)
        self._open |= {draft.request.id: draft for draft in drafts if draft.tokens}
        pairs = zip(drafts, budget.best(drafts)[0], strict=True)
        draft_tokens = {draft.request.id: draft.tokens[:count] for draft, count in pairs if count}
        return scheduler.with_drafts(plan, draft_tokens) if draft_tokens else plan

    def learn(self, plan: StepPlan, chosen: Mapping[int, Sequence[int]], seconds: float) -> None:
        self._costs.add(plan.tokens, seconds)
        for row in plan.rows:
            tokens = chosen.get(row.request_id, ())
            if row.drafts and tokens:
                self.counts += Counts(drafts=1, drafted_tokens=row.drafts, accepted_tokens=len(tokens) - 1)
            # The first draft token that was left out of the step is judged too, at no cost.
            if (draft := self._open.pop(row.request_id, None)) is not None:
                for draft_token, grade, token in zip(draft.tokens, draft.grades, tokens, strict=False):
                    draft.acceptance.add(grade, draft_token == token)

    def drop(self, request_id: int) -> None:
        self._acceptance.pop(request_id, None)
        self._open.pop(request_id, None)
        self._drafter.drop(request_id)
