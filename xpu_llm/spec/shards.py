"""What each rank holds when a model is split by tensor and by pipeline stage."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Offload, ParallelConfig
from xpu_llm.layers.cuts import share
from xpu_llm.layers.kind import LayerKind
from xpu_llm.layers.layer import Layer, LayerCut, cut_layer
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.mtp import in_drafting_formats


@dataclass(frozen=True)
class ModelShard:
    """One rank's part of a model. Ranks are numbered stage by stage."""

    model: ModelSpec
    precision: Precision
    parallel: ParallelConfig = ParallelConfig()  # noqa: RUF009 (frozen)
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.rank // self.parallel.tensor

    @property
    def place(self) -> int:
        """Among the ranks of its stage."""
        return self.rank % self.parallel.tensor

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.parallel.pipeline - 1

    @property
    def vocabulary(self) -> range:
        return share(self.model.vocab_size, self.parallel.tensor, self.place)

    @property
    def vocab_rows(self) -> int:
        """A split embedding ends with a row of zeros, which stands for the tokens of other ranks."""
        return len(self.vocabulary) + (self.parallel.tensor > 1)

    @cached_property
    def cuts(self) -> dict[int, LayerCut]:
        """By the layer's index in the model."""
        indices = _indices(self.model, self.parallel, self.stage)
        layers = {
            index: _as_held(self.model, self.precision, index, self.parallel.offload) for index in indices
        }
        return {
            index: cut_layer(layer, self.parallel.tensor, self.place, self.precision.layers)
            for index, layer in layers.items()
        }

    @cached_property
    def layers(self) -> dict[int, Layer]:
        return {index: cut.layer for index, cut in self.cuts.items()}


@dataclass(frozen=True, eq=False)
class ShardShape:
    """What some ranks hold, each its own slice of the same shape."""

    ranks: tuple[int, ...]
    stage: int
    layers: dict[Layer, tuple[int, ...]]  # each distinct slice of a layer, with the layers that have it
    vocab_rows: int
    first: bool
    last: bool

    @cached_property
    def kinds(self) -> list[LayerKind]:
        return list(dict.fromkeys(kind for layer in self.layers for kind in layer.kinds))


@lru_cache(maxsize=256)
def shard_shapes(model: ModelSpec, precision: Precision, parallel: ParallelConfig) -> tuple[ShardShape, ...]:
    if parallel.tensor > model.fewest_heads:
        raise InputError(
            f"--tensor-parallel-size {parallel.tensor} is more than the model's {model.fewest_heads} heads."
        )
    if parallel.pipeline > (count := len(model.layers)):
        raise InputError(
            f"--pipeline-parallel-size {parallel.pipeline} is more than the model's {count} layers."
        )
    found = []
    for stage in range(parallel.pipeline):
        kinds: dict[Layer, list[int]] = defaultdict(list)
        for index in _indices(model, parallel, stage):
            kinds[_as_held(model, precision, index, parallel.offload)].append(index)
        alike: dict[tuple[int, tuple[Layer, ...]], list[int]] = defaultdict(list)
        for place in range(parallel.tensor):
            shard = ModelShard(model, precision, parallel, stage * parallel.tensor + place)
            slices = tuple(
                cut_layer(layer, parallel.tensor, place, precision.layers).layer for layer in kinds
            )
            alike[shard.vocab_rows, slices].append(shard.rank)
        for (vocab_rows, slices), ranks in alike.items():
            layers: dict[Layer, tuple[int, ...]] = {}
            for piece, indices in zip(slices, kinds.values(), strict=True):
                layers[piece] = (*layers.get(piece, ()), *indices)
            found.append(
                ShardShape(
                    tuple(ranks), stage, layers, vocab_rows, stage == 0, stage == parallel.pipeline - 1
                )
            )
    return tuple(found)


def _indices(model: ModelSpec, parallel: ParallelConfig, stage: int) -> range:
    """Only a run of one stage has an MTP head."""
    own = parallel.layers_of(stage, len(model.layers))
    return range(own.start, own.stop + len(model.mtp_layers))


def _as_held(model: ModelSpec, precision: Precision, index: int, offload: Offload) -> Layer:
    if (layer := model.all_layers[index]).is_mtp:
        return in_drafting_formats(layer, model.hidden_size, precision)
    if formats := precision.chosen_by_layer.get(index):
        layer = replace(layer, formats=formats)
    if index in offload.layers:
        return replace(layer, is_on_cpu=True)
    count = offload.experts[index] if offload.experts else 0
    return replace(layer, cpu_experts=count) if count else layer


def shape_of(shard: ModelShard) -> ShardShape:
    return next(
        s for s in shard_shapes(shard.model, shard.precision, shard.parallel) if shard.rank in s.ranks
    )
