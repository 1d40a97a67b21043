"""One of several ways to compute a call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from xpu_llm.backends.calls import Call
from xpu_llm.backends.selfcheck.trials import Size


@dataclass(frozen=True)
class Candidate:
    name: str
    supports: Callable[[Call, Size], bool]
    # Those of one tier compete in speed. The next tier is tried only if none of them is correct.
    tier: int = field(default=0, kw_only=True)


AnyCandidate = TypeVar("AnyCandidate", bound=Candidate)
