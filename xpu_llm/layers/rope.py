"""Rotary position encodings."""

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
class OtherScaling:
    """One that the engine cannot compute. It takes no more memory than the others."""

    kind: str


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | OtherScaling


@dataclass(frozen=True)
class Rope:
    width: int  # of the part of a head that turns
    theta: float
    scaling: RopeScaling | None = None
