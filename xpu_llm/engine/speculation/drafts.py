"""Guesses with their chances, and how many of them are worth a place in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from xpu_llm.scheduler.request import Request
from xpu_llm.spec.run import Sampling

_PRIOR_GUESSES = 4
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
    """Of a step without drafts."""

    new_tokens: int
    seconds: float
    seconds_per_token: float
    spare_tokens: int

    @property
    def least_chance(self) -> float:
        """Below it, a guess would lower the step's tokens a second."""
        return self.seconds_per_token * self.new_tokens / self.seconds

    def best(self, drafts: Sequence[Draft]) -> tuple[list[int], float]:
        """How many tokens to take of each draft for the most tokens a second, and that rate."""
        counts, tokens, seconds = [0] * len(drafts), float(self.new_tokens), self.seconds
        guesses = [(chance, index) for index, draft in enumerate(drafts) for chance in draft.chances]
        for chance, index in sorted(guesses, reverse=True)[: self.spare_tokens]:
            if chance * seconds <= self.seconds_per_token * tokens:
                break
            counts[index] += 1
            tokens, seconds = tokens + chance, seconds + self.seconds_per_token
        return counts, tokens / seconds


class Drafter(Protocol):
    priors: Sequence[float]  # by grade: the chance that a guess is right, for a new request

    def fill(self, drafts: Sequence[Draft], forecast: Forecast) -> None:
        """Adds guesses to empty drafts, while they may pay."""

    def drop(self, request_id: int) -> None: ...
