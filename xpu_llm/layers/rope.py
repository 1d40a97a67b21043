"""Rotary position encodings."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    fast_rotations: float
    slow_rotations: float
    amplitude: float
    truncate: bool


@dataclass(frozen=True)
class LongScaling:
    """A request of more than `original_context` tokens has the long factors, at all of its positions."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    amplitude: float


@dataclass(frozen=True)
class ProportionalScaling:
    """Only a share of the pairs turns: the fastest ones."""

    share: float
    factor: float


@dataclass(frozen=True)
class OtherScaling:
    """One that the engine cannot compute. It takes no more memory than the others."""

    kind: str


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | ProportionalScaling | OtherScaling


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's: a query is multiplied by 1 + beta * ln(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class Rope:
    width: int  # of the part of a head that turns
    theta: float
    scaling: RopeScaling | None = None
    is_interleaved: bool = False  # whether neighbours pair, instead of the two halves
    query_scaling: QueryScaling | None = None

    @property
    def table_width(self) -> int:
        """A position's cosines, its sines, and any factor for its queries."""
        return self.width + (self.query_scaling is not None)


NO_ROPE = Rope(2, 1, LinearScaling(math.inf))  # infinitely slow, it turns nothing
