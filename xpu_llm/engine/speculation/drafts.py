"""Draft tokens with their chances, and how many of them are worth a place in a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from xpu_llm.engine.grammar import Grammar
from xpu_llm.engine.speculation.alignment import Alignment
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.scheduler.request import Request

_PRIOR_DRAFTS = 8
_MEMORY = 0.99  # per step, so that a drafter that has been given up on gets another try
# By grade: the chance that a draft token is right, for a new request.
LOOKUP_PRIORS = (0.2, 0.42, 0.62, 0.77, 0.9, 0.98)  # matches of 1, 2, up to 4, 8 and 16, and more tokens
MODEL_PRIORS = (0.25, 0.4, 0.55, 0.7, 0.85, 0.95)  # by the probability that the drafter gives it
FORCED_PRIORS = (0.5, 0.92, 1.0)  # the end of a forced text, the rest of it, and the only token allowed


class AcceptanceStats:
    """How often one drafter's tokens were right for one request, by the grade that it gave them."""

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
        if any(self._tried):
            self._right = [_MEMORY * count for count in self._right]
            self._tried = [_MEMORY * count for count in self._tried]

    def add(self, grade: int, was_right: bool) -> None:
        self._right[grade] += was_right
        self._tried[grade] += 1


class Acceptance:
    """One request's, for each drafter."""

    def __init__(self) -> None:
        self.lookup, self.model, self.forced = map(
            AcceptanceStats, (LOOKUP_PRIORS, MODEL_PRIORS, FORCED_PRIORS)
        )

    def fade(self) -> None:
        for stats in (self.lookup, self.model, self.forced):
            stats.fade()


@dataclass(slots=True)
class Draft:
    request: Request
    settings: EngineRequest
    acceptance: Acceptance
    most: int
    grammar: Grammar | None = None
    alignment: Alignment = field(default_factory=Alignment)
    tokens: list[int] = field(default_factory=list)
    grades: list[tuple[AcceptanceStats, int]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token and all before it are right

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    @property
    def has_room(self) -> bool:
        return len(self.tokens) < self.most

    def add(self, token: int, stats: AcceptanceStats, grade: int) -> bool:
        """Unless the grammar rules it out."""
        if self.grammar is not None and not self.grammar.look_ahead(token):
            return False
        self.chances.append(self.chance * stats.chance(grade))
        self.tokens.append(token)
        self.grades.append((stats, grade))
        return True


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
