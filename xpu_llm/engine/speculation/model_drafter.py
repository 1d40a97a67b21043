"""What the drafters share that run a small step for each draft token."""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Mapping, Sequence

from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.drafts import Draft, DraftBudget
from xpu_llm.ipc.messages import Token
from xpu_llm.scheduler.step_plan import StepPlan

_GRADE_BOUNDS = [math.log(probability) for probability in (0.2, 0.4, 0.6, 0.8, 0.95)]


class ModelDrafter(ABC):
    def __init__(self, vocab_size: int) -> None:
        """`vocab_size` is the large model's. A small one may be padded differently."""
        self._vocab_size = vocab_size
        self._costs = StepCosts()

    def fill(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        """Adds draft tokens to those that are empty, while they may pay."""
        going_on = [draft for draft in drafts if not draft.tokens and self._can_start(draft)]
        if not (going_on := self._worth_a_step(going_on, drafts, budget)):
            self._costs.skip()
        while going_on:
            started = time.perf_counter()
            step_tokens, sampled = self._step(going_on)
            if not step_tokens:
                return
            self._costs.add(step_tokens, time.perf_counter() - started)
            budget.drafting_seconds += self._costs.seconds(len(going_on))
            going_on = self._worth_a_step([d for d, token in sampled if self._add(d, token)], drafts, budget)

    def follow(self, plan: StepPlan, chosen: Mapping[int, Sequence[int]]) -> None:  # noqa: B027 (optional)
        """After each step of the large model, once its tokens are committed."""

    def drop(self, request_id: int) -> None:  # noqa: B027 (optional)
        pass

    @abstractmethod
    def _can_start(self, draft: Draft) -> bool: ...

    @abstractmethod
    def _step(self, drafts: list[Draft]) -> tuple[int, list[tuple[Draft, Token]]]:
        """How many tokens it computed, and the next token of those drafts that got one."""

    def _add(self, draft: Draft, token: Token) -> bool:
        grade = bisect(_GRADE_BOUNDS, token.logprob or 0)
        return 0 <= token.id < self._vocab_size and draft.add(token.id, draft.acceptance.model, grade)

    def _worth_a_step(
        self, going_on: list[Draft], drafts: Sequence[Draft], budget: DraftBudget
    ) -> list[Draft]:
        rate = budget.best(drafts)[1]
        least = rate * (budget.costs.seconds_per_token + self._costs.seconds_per_token)
        gains = [(draft, draft.chance * draft.acceptance.model.mean_chance - least) for draft in going_on]
        paying = [(draft, gain) for draft, gain in gains if gain > 0 and draft.has_room]
        fixed_seconds = self._costs.seconds(len(paying)) - len(paying) * self._costs.seconds_per_token
        is_worth = sum(gain for _, gain in paying) > rate * fixed_seconds
        return [draft for draft, _ in paying] if is_worth else []
