"""What each rank holds when a model is split by tensor and by pipeline stage."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache

from xpu_llm.spec.errors import InputError
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import Attention, Dense, Experts, Layer, ModelSpec, RecurrentState
from xpu_llm.spec.run import Split
from xpu_llm.spec.sizes import ceil_div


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
    unit = precision.layers.group_size or 1
    found, first_layer = [], 0
    for stage in range(split.pipeline):
        end_layer = first_layer + _share(len(model.layers), split.pipeline, stage)
        kinds: dict[Layer, list[int]] = defaultdict(list)
        for index in range(first_layer, end_layer):
            kinds[model.layers[index]].append(index)
        alike: dict[tuple[int, tuple[Layer, ...]], list[int]] = defaultdict(list)
        for place in range(split.tensor):
            slices = tuple(_slice(layer, split.tensor, place, unit) for layer in kinds)
            alike[_share(model.vocab_size, split.tensor, place), slices].append(stage * split.tensor + place)
        for (vocab_rows, slices), ranks in alike.items():
            layers: dict[Layer, tuple[int, ...]] = {}
            for piece, indices in zip(slices, kinds.values(), strict=True):
                layers[piece] = (*layers.get(piece, ()), *indices)
            found.append(
                Shard(tuple(ranks), stage, layers, vocab_rows, stage == 0, stage == split.pipeline - 1)
            )
        first_layer = end_layer
    return tuple(found)


def _share(total: int, parts: int, index: int) -> int:
    """As even as can be; the first parts take what is over."""
    return total // parts + (index < total % parts)


def _heads(groups: int, per_group: int, ranks: int, place: int) -> tuple[int, int]:
    """A rank's shared heads (KV or key) and their dependants. With too few groups, each is repeated."""
    if groups >= ranks:
        held = _share(groups, ranks, place)
        return held, held * per_group
    return 1, _share(per_group, _share(ranks, groups, place % groups), place // groups)


def _width(width: int, ranks: int, place: int, unit: int) -> int:
    """Cut between quantization groups, so that no group's scale has to be shared."""
    return min(width, _share(ceil_div(width, unit), ranks, place) * unit) if ranks > 1 else width


def _slice(layer: Layer, ranks: int, place: int, unit: int) -> Layer:
    mixer, network = layer.mixer, layer.feed_forward
    match mixer:
        case Attention():
            kv_heads, query_heads = _heads(mixer.kv_heads, mixer.query_heads // mixer.kv_heads, ranks, place)
            mixer = replace(mixer, query_heads=query_heads, kv_heads=kv_heads)
        case RecurrentState():
            key_heads, value_heads = _heads(
                mixer.key_heads, mixer.value_heads // mixer.key_heads, ranks, place
            )
            mixer = replace(mixer, key_heads=key_heads, value_heads=value_heads)
    match network:
        case Dense():
            network = replace(network, width=_width(network.width, ranks, place, unit))
        case Experts():
            shared_width = _width(network.shared_width, ranks, place, unit)
            network = replace(network, held=_share(network.count, ranks, place), shared_width=shared_width)
    return replace(layer, mixer=mixer, feed_forward=network)
