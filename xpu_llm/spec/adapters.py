"""The LoRA adapters of a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class LowRank(NamedTuple):
    """What an adapter adds to one part of a layer's matrix."""

    layer: int
    part: str
    rank: int
    scale: float
    module: str  # what its two tensors' names begin with


@dataclass(frozen=True)
class AdapterSpec:
    name: str | None  # by which a request chooses it; None: it was given as the model, and has its names
    matrices: tuple[LowRank, ...]


def highest_ranks(adapters: Sequence[AdapterSpec]) -> dict[int, tuple[tuple[str, int], ...]]:
    """By layer, and there by part."""
    found: dict[int, dict[str, int]] = {}
    for matrix in (matrix for adapter in adapters for matrix in adapter.matrices):
        own = found.setdefault(matrix.layer, {})
        own[matrix.part] = max(matrix.rank, own.get(matrix.part, 0))
    return {layer: tuple(sorted(own.items())) for layer, own in found.items()}
