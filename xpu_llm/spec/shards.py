"""What each rank holds when a model is split by tensor and by pipeline stage."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Split
from xpu_llm.layers.cuts import LayerCut, cut_layer, share
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.model import Experts, Layer, ModelSpec


@dataclass(frozen=True)
class Portion:
    """One rank's part of a model. Ranks are numbered stage by stage."""

    model: ModelSpec
    precision: Precision
    split: Split = Split()  # noqa: RUF009 (frozen)
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.split.tensor

    @property
    def place(self) -> int:
        """Among the ranks of its stage."""
        return self.rank % self.split.tensor

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.split.pipeline - 1

    @property
    def vocabulary(self) -> range:
        return share(self.model.vocab_size, self.split.tensor, self.place)

    @property
    def vocab_rows(self) -> int:
        """A split embedding ends with a row of zeros, which stands for the tokens of other ranks."""
        return len(self.vocabulary) + (self.split.tensor > 1)

    @cached_property
    def cuts(self) -> dict[int, LayerCut]:
        """By the layer's index in the model."""
        indices = self.split.layers_of(self.stage, len(self.model.layers))
        return {
            index: cut_layer(self.model.layers[index], self.split.tensor, self.place, self.precision.layers)
            for index in indices
        }

    @cached_property
    def layers(self) -> dict[int, Layer]:
        return {index: cut.layer for index, cut in self.cuts.items()}


@dataclass(frozen=True, eq=False)
class Shard:
    """What some ranks hold, each its own slice of the same shape."""

    ranks: tuple[int, ...]
    stage: int
    layers: dict[Layer, tuple[int, ...]]  # each distinct slice of a layer, with the layers that have it
    vocab_rows: int
    first: bool
    last: bool


@lru_cache(maxsize=256)
def shards(model: ModelSpec, precision: Precision, split: Split) -> tuple[Shard, ...]:
    if split.tensor > model.fewest_heads:
        raise InputError(
            f"--tensor-parallel-size {split.tensor} is more than the model's {model.fewest_heads} heads."
        )
    if split.pipeline > len(model.layers):
        raise InputError(
            f"--pipeline-parallel-size {split.pipeline} is more than the model's {len(model.layers)} layers."
        )
    found = []
    for stage in range(split.pipeline):
        kinds: dict[Layer, list[int]] = defaultdict(list)
        for index in split.layers_of(stage, len(model.layers)):
            kinds[model.layers[index]].append(index)
        alike: dict[tuple[int, tuple[Layer, ...]], list[int]] = defaultdict(list)
        for place in range(split.tensor):
            portion = Portion(model, precision, split, stage * split.tensor + place)
            slices = tuple(
                _shape(cut_layer(layer, split.tensor, place, precision.layers).layer) for layer in kinds
            )
            alike[portion.vocab_rows, slices].append(portion.rank)
        for (vocab_rows, slices), ranks in alike.items():
            layers: dict[Layer, tuple[int, ...]] = {}
            for piece, indices in zip(slices, kinds.values(), strict=True):
                layers[piece] = (*layers.get(piece, ()), *indices)
            found.append(
                Shard(tuple(ranks), stage, layers, vocab_rows, stage == 0, stage == split.pipeline - 1)
            )
    return tuple(found)


def shard_of(portion: Portion) -> Shard:
    return next(s for s in shards(portion.model, portion.precision, portion.split) if portion.rank in s.ranks)


def _shape(layer: Layer) -> Layer:
    """Which experts a rank holds does not change their size."""
    network = layer.feed_forward
    return (
        replace(layer, feed_forward=replace(network, first_held=0)) if isinstance(network, Experts) else layer
    )
