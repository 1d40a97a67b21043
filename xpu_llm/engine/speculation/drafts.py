"""Guesses with their chances, and how many of them are worth a place in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

from xpu_llm.base.run import Sampling
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.scheduler.request import Request

_PRIOR_GUESSES = 8
_MEMORY = 0.99  # per step, so that a drafter that has been given up on gets another try


class Record:
    """How often one request's guesses were right, by the grade that the drafter gave them."""

    __slots__ = ("_priors", "_right", "_tried")

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._tried = [0.0] * len(priors), [0.0] * len(priors)

    def chance(self, grade: int) -> float:
        """That a guess is right, if those before it are."""
        return (self._right[grade] + _PRIOR_GUESSES * self._priors[grade]) / (
            self._tried[grade] + _PRIOR_GUESSES
        )

    @property
    def mean_chance(self) -> float:
        """For a guess that has no grade yet."""
        prior = sum(self._priors) / len(self._priors)
        return (sum(self._right) + _PRIOR_GUESSES * prior) / (sum(self._tried) + _PRIOR_GUESSES)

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
    record: Record
    most: int
    tokens: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token and all before it are right

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, grade: int) -> None:
        self.chances.append(self.chance * self.record.chance(grade))
        self.tokens.append(token)
        self.grades.append(grade)


@dataclass
class Forecast:
    """Of a step that has no drafts yet."""

    costs: StepCosts
    tokens: int
    new_tokens: int
    spare_tokens: int
    drafting_seconds: float = 0

    @property
    def least_chance(self) -> float:
        """Below about this, a guess would lower the step's tokens a second."""
        return self.costs.seconds_per_token * self.new_tokens / self.costs.seconds(self.tokens)

    def best(self, drafts: Sequence[Draft]) -> tuple[list[int], float]:
        """How many tokens to take of each draft for the most tokens a second, and that rate."""
        guesses = [(chance, index) for index, draft in enumerate(drafts) for chance in draft.chances]
        guesses = sorted(guesses, reverse=True)[: self.spare_tokens]
        expected = accumulate((chance for chance, _ in guesses), initial=float(self.new_tokens))
        rates = [
            tokens / (self.costs.seconds(size) + self.drafting_seconds)
            for size, tokens in enumerate(expected, self.tokens)
        ]
        counts = [0] * len(drafts)
        for _, index in guesses[: rates.index(rate := max(rates))]:
            counts[index] += 1
        return counts, rate


class Drafter(Protocol):
    priors: Sequence[float]  # by grade: the chance that a guess is right, for a new request

    def fill(self, drafts: Sequence[Draft], forecast: Forecast) -> None:
        """Adds guesses to empty drafts, while they may pay."""

    def drop(self, request_id: int) -> None: ...
