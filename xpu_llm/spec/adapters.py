"""The LoRA adapters of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdapterSpec:
    name: str | None  # by which a request chooses it; None: it was given as the model, and has its names
    ranks: frozenset[tuple[int, str, int]]  # a layer, a part of one of its matrices, and the rank there
