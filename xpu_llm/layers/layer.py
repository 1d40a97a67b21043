"""One layer of a decoder: a mixer and a feed-forward network, each behind a norm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.cuts import ColumnCuts, RowCuts
from xpu_llm.layers.kind import Context, LayerKind
from xpu_llm.layers.weight import Weight, vector_weight
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.schemes import Scheme


@dataclass(frozen=True)
class Layer:
    mixer: LayerKind
    feed_forward: LayerKind
    post_norms: bool = False
    # In a quantized checkpoint, how each part of a matrix is stored. Those without an entry are floats.
    schemes: frozenset[tuple[str, Scheme]] | None = None
    # When a GPU offloads it whole, or the last so many of its experts.
    is_on_cpu: bool = False
    cpu_experts: int = 0

    @property
    def kinds(self) -> dict[str, LayerKind]:
        return {"mixer": self.mixer, "feed_forward": self.feed_forward}

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        for place in self.kinds:
            yield vector_weight(f"{place}_norm", hidden)
            if self.post_norms:
                yield vector_weight(f"{place}_post_norm", hidden)
        for kind in self.kinds.values():
            yield from kind.weights(hidden, format, floats)

    def forward(self, context: Context) -> None:
        for place, kind in self.kinds.items():
            context.norm(f"{place}_norm", context.hidden, context.normed)
            kind.forward(context, f"{place}_post_norm" if self.post_norms else None)


@dataclass(frozen=True)
class LayerCut:
    layer: Layer
    rows: RowCuts
    columns: ColumnCuts


@lru_cache(maxsize=4096)
def cut_layer(layer: Layer, ranks: int, place: int, format: WeightFormat) -> LayerCut:
    if ranks == 1:
        return LayerCut(layer, {}, {})
    mixer, rows, columns = layer.mixer.shard(ranks, place, format)
    network, network_rows, network_columns = layer.feed_forward.shard(ranks, place, format)
    rows, columns = rows | network_rows, columns | network_columns
    schemes = layer.schemes and frozenset(
        (part, scheme.cut_at(columns[part].start) if part in columns else scheme)
        for part, scheme in layer.schemes
    )
    cpu_experts = ceil_div(
        layer.cpu_experts * len(network.held_range), len(layer.feed_forward.held_range) or 1
    )
    own = replace(layer, mixer=mixer, feed_forward=network, schemes=schemes, cpu_experts=cpu_experts)
    return LayerCut(own, rows, columns)
