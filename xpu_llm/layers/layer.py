"""One layer of a decoder: a mixer and a feed-forward network, each behind a norm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.cuts import ColumnCuts, RowCuts
from xpu_llm.layers.kind import Context, LayerKind, StepBuffer
from xpu_llm.layers.per_layer_input import PerLayerInput
from xpu_llm.layers.weight import Weight, vector_weight
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.quant.schemes import Scheme


@dataclass(frozen=True)
class Absent(LayerKind):
    """In a layer that has only a mixer, or only a network."""

    ops = ()

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        return iter(())

    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]:
        return self, {}, {}

    def buffers(self) -> dict[str, StepBuffer]:
        return {}

    def forward(self, context: Context, post_norm: str | None) -> None:
        pass


@dataclass(frozen=True)
class Layer:
    mixer: LayerKind
    feed_forward: LayerKind
    post_norms: bool = False
    per_layer_input: PerLayerInput | None = None
    has_layer_norms: bool = False  # after each block, in place of the RMS norm before it
    is_scaled: bool = False  # at its end, by a stored number
    # In a quantized checkpoint, how each part of a matrix is stored. Those without an entry are floats.
    schemes: frozenset[tuple[str, Scheme]] | None = None
    formats: tuple[tuple[str, WeightFormat], ...] = ()  # by weight, where `auto` has chosen
    low_ranks: tuple[tuple[str, int], ...] = ()  # by part, where adapters add to it
    # When a GPU offloads it whole, or the last so many of its experts.
    is_on_cpu: bool = False
    cpu_experts: int = 0
    # In an MTP head: what comes before or after it, and its hidden size if that is not the model's.
    is_mtp: bool = False
    mtp_ends: tuple[LayerKind, ...] = ()
    width: int | None = None

    @property
    def kinds(self) -> list[LayerKind]:
        return [*self._blocks.values(), *filter(None, [self.per_layer_input]), *self.mtp_ends]

    @property
    def _blocks(self) -> dict[str, LayerKind]:
        blocks = {"mixer": self.mixer, "feed_forward": self.feed_forward}
        return {place: kind for place, kind in blocks.items() if not isinstance(kind, Absent)}

    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        hidden = self.width or hidden
        for place in self._blocks:
            yield vector_weight(f"{place}_norm", hidden)
            if self.has_layer_norms:
                yield vector_weight(f"{place}_norm_bias", hidden)
            if self.post_norms:
                yield vector_weight(f"{place}_post_norm", hidden)
        for kind in self.kinds:
            yield from kind.weights(hidden, format, floats)
        if self.is_scaled:
            yield vector_weight("layer_scale", 1)

    def forward(self, context: Context) -> None:
        for place, kind in self._blocks.items():
            if self.has_layer_norms:
                kind.forward(replace(context, normed=context.hidden), None)
                context.layer_norm(context.tensor(f"{place}_norm"), context.tensor(f"{place}_norm_bias"))
                continue
            context.norm(f"{place}_norm", context.hidden, context.normed)
            kind.forward(context, f"{place}_post_norm" if self.post_norms else None)
        if self.per_layer_input:
            self.per_layer_input.forward(context, None)
        if self.is_scaled:
            context.ops.scale(context.count, context.hidden, context.tensor("layer_scale"), context.hidden)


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
    ends = {part: 0 if place == ranks - 1 else own.stop for part, own in columns.items()}
    schemes = layer.schemes and frozenset(
        (part, scheme.cut_at(columns[part].start, ends[part]) if part in columns else scheme)
        for part, scheme in layer.schemes
    )
    cpu_experts = ceil_div(
        layer.cpu_experts * len(network.held_range), len(layer.feed_forward.held_range) or 1
    )
    own = replace(layer, mixer=mixer, feed_forward=network, schemes=schemes, cpu_experts=cpu_experts)
    return LayerCut(own, rows, columns)
