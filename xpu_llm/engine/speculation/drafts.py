"""Draft tokens with their chances, and how many of them are worth a place in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.scheduler.request import Request

_PRIOR_DRAFTS = 8
_MEMORY = 0.99  # per step, so that a drafter that has been given up on gets another try


class AcceptanceStats:
    """How often one request's draft tokens were right, by the grade that the drafter gave them."""

    __slots__ = ("_priors", "_right", "_tried")

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._tried = [0.0] * len(priors), [0.0] * len(priors)

    def chance(self, grade: int) -> float:
        """That a draft token is right, if those before it are."""
        return (self._right[grade] + _PRIOR_DRAFTS * self._priors[grade]) / (
            self._tried[grade] + _PRIOR_DRAFTS
        )

    @property
    def mean_chance(self) -> float:
        """For a draft token that has no grade yet."""
        prior = sum(self._priors) / len(self._priors)
        return (sum(self._right) + _PRIOR_DRAFTS * prior) / (sum(self._tried) + _PRIOR_DRAFTS)

    def fade(self) -> None:
        self._right = [_MEMORY * count for count in self._right]
        self._tried = [_MEMORY * count for count in self._tried]

    def add(self, grade: int, was_right: bool) -> None:
        self._right[grade] += was_right
        self._tried[grade] += 1


@dataclass(slots=True)
class Draft:
    request: Request
    sampling: Sampling
    acceptance: AcceptanceStats
    most: int
    tokens: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token and all before it are right

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, grade: int) -> None:
        self.chances.append(self.chance * self.acceptance.chance(grade))
        self.tokens.append(token)
        self.grades.append(grade)


@dataclass
class DraftBudget:
    """Of a step that has no drafts yet."""

    costs: StepCosts
    tokens: int
    new_tokens: int
    spare_tokens: int
    drafting_seconds: float = 0

    @property
    def least_chance(self) -> float:
        """Below about this, a draft token would lower the step's tokens a second."""
        return self.costs.seconds_per_token * self.new_tokens / self.costs.seconds(self.tokens)

    def best(self, drafts: Sequence[Draft]) -> tuple[list[int], float]:
        """How many tokens to take of each draft for the most tokens a second, and that rate."""
        draft_tokens = [(chance, index) for index, draft in enumerate(drafts) for chance in draft.chances]
        draft_tokens = sorted(draft_tokens, reverse=True)[: self.spare_tokens]
        expected = accumulate((chance for chance, _ in draft_tokens), initial=float(self.new_tokens))
        rates = [
            tokens / (self.costs.seconds(size) + self.drafting_seconds)
            for size, tokens in enumerate(expected, self.tokens)
        ]
        counts = [0] * len(drafts)
        for _, index in draft_tokens[: rates.index(rate := max(rates))]:
            counts[index] += 1
        return counts, rate


class Drafter(Protocol):
    priors: Sequence[float]  # by grade: the chance that a draft token is right, for a new request

    def fill(self, drafts: Sequence[Draft], budget: DraftBudget) -> None:
        """Adds draft tokens to empty drafts, while they may pay."""

    def drop(self, request_id: int) -> None: ...
