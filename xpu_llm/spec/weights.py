"""The weights of a model as the engine holds them. The memory table and the loader share this list."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.quant.formats import FORMATS, Precision, WeightFormat
from xpu_llm.spec.model import MLP, Attention, GatedDeltaNet, Layer, ModelSpec, MoE
from xpu_llm.spec.shards import ModelShard

EXPERT_ROW_MULTIPLE = 32  # so that each expert starts where a panel of the CPU's layout does
_SLAB_ROW_MULTIPLE = EXPERT_ROW_MULTIPLE


@dataclass(frozen=True)
class Weight:
    """A matrix, or without `format` a float32 vector. Its `parts` are stacked, each with its row count."""

    name: str
    parts: dict[str, int]
    columns: int = 1
    format: WeightFormat | None = None
    layer: int | None = None
    experts: int = 0  # if any, the matrix has each one's rows in turn
    expert_bytes: int = 0  # of one in the larger of the experts' two matrices, which are cut alike
    share_read: float = 1  # by one token
    stays_float: bool = False  # too small and too sensitive to quantize
    # Parts that differ in format or in the order of their columns cannot be stacked: each is a piece.
    piece_of: "Weight | None" = None
    is_permuted: bool = False  # then its `order_name` has, for each of its columns, that of the input

    @property
    def stack(self) -> "Weight":
        return self.piece_of or self

    @property
    def first_row(self) -> int:
        """In the stack."""
        return rows_before(self.stack.parts, next(iter(self.parts)))

    @property
    def order_name(self) -> str:
        return f"{self.buffer_name}_order"

    @property
    def rows(self) -> int:
        return sum(self.parts.values())

    @property
    def expert_stride(self) -> int:
        return round_up(self.rows, EXPERT_ROW_MULTIPLE)

    @property
    def held_rows(self) -> int:
        return self.experts * self.expert_stride or self.rows

    @property
    def buffer_name(self) -> str:
        return self.name if self.layer is None else layer_buffer_name(self.layer, self.name)

    def slabs(self, most_bytes: int | None) -> dict[str, range]:
        """The buffers that hold a matrix, each with its rows. An expert is never cut."""
        assert self.format is not None
        rows, unit = self.held_rows, self.expert_stride if self.experts else _SLAB_ROW_MULTIPLE
        units, unit_bytes = (
            ceil_div(rows, unit),
            self.expert_bytes or self.format.matrix_bytes(unit, self.columns),
        )
        if most_bytes is None or self.stays_float or units * unit_bytes <= most_bytes:
            return {self.buffer_name: range(rows)}
        count = ceil_div(units, max(1, most_bytes // unit_bytes))
        step = unit * ceil_div(units, count)  # alike, so that they share kernels
        return {
            f"{self.buffer_name}.{index}": range(first, min(first + step, rows))
            for index, first in enumerate(range(0, rows, step))
        }


def rows_before(parts: dict[str, int], part: str) -> int:
    return sum(list(parts.values())[: list(parts).index(part)])


def layer_buffer_name(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def model_weights(model: ModelSpec, precision: Precision) -> Iterator[Weight]:
    """Of a model on one rank."""
    return shard_weights(ModelShard(model, precision))


def shard_weights(shard: ModelShard) -> Iterator[Weight]:
    model, precision = shard.model, shard.precision
    yield from end_weights(model, precision, shard.vocab_rows, shard.first, shard.last)
    for index, layer in shard.layers.items():
        yield from (
            replace(weight, layer=index) for weight in layer_weights(layer, model.hidden_size, precision)
        )


def end_weights(
    model: ModelSpec, precision: Precision, vocab_rows: int, first: bool, last: bool
) -> Iterator[Weight]:
    """What comes before and after the layers. Across a pipeline, a tied head is a second copy."""
    hidden, is_head = model.hidden_size, last and model.tied_head and precision.head is None
    if first:
        yield Weight("embedding", {"embedding": vocab_rows}, hidden, precision.vocabulary, share_read=is_head)
    if last:
        yield _vector("final_norm", hidden)
        if not (first and is_head):
            yield Weight("head", {"head": vocab_rows}, hidden, precision.head or precision.vocabulary)


def layer_weights(layer: Layer, hidden: int, precision: Precision) -> Iterator[Weight]:
    weights = list(_in_stored_formats(layer, hidden, precision))
    sizes = [w.format.matrix_bytes(w.expert_stride, w.columns) for w in weights if w.experts and w.format]
    return (replace(weight, expert_bytes=max(sizes)) if weight.experts else weight for weight in weights)


def _in_stored_formats(layer: Layer, hidden: int, precision: Precision) -> Iterator[Weight]:
    floats, schemes = FORMATS[precision.dtype], dict(layer.schemes or ())
    for weight in stacked_weights(layer, hidden, precision.layers, floats):
        if layer.schemes is None or weight.format is None or weight.stays_float:
            yield weight
            continue
        pieces = [
            replace(
                weight,
                name=f"{weight.name}.{part}",
                parts={part: rows},
                format=schemes[part].format if part in schemes else floats,
                piece_of=weight,
                is_permuted=part in schemes and schemes[part].is_permuted,
            )
            for part, rows in weight.parts.items()
        ]
        first = pieces[0]
        if (
            all(piece.format == first.format and not piece.is_permuted for piece in pieces)
            or len(pieces) == 1
        ):
            yield replace(weight, format=first.format, is_permuted=first.is_permuted)
        else:
            yield from pieces


def stacked_weights(
    layer: Layer, hidden: int, format: WeightFormat, floats: WeightFormat
) -> Iterator[Weight]:
    """As they are if all that can be quantized is in `format`."""
    for place in ("mixer", "feed_forward"):
        yield _vector(f"{place}_norm", hidden)
        if layer.post_norms:
            yield _vector(f"{place}_post_norm", hidden)
    if isinstance(layer.mixer, Attention):
        yield from _attention(layer.mixer, hidden, format)
    else:
        yield from _state(layer.mixer, hidden, format, floats)
    if isinstance(layer.feed_forward, MLP):
        yield from _dense(layer.feed_forward, hidden, format)
    else:
        yield from _experts(layer.feed_forward, hidden, format, floats)


def _vector(name: str, length: int) -> Weight:
    return Weight(name, {name: length})


def _linear(
    name: str, parts: dict[str, int], columns: int, format: WeightFormat, bias: bool
) -> Iterator[Weight]:
    yield Weight(name, parts, columns, format)
    if bias:
        yield Weight(f"{name}_bias", {f"{part}_bias": rows for part, rows in parts.items()})


def _attention(spec: Attention, hidden: int, format: WeightFormat) -> Iterator[Weight]:
    qkv = {"query": spec.query_width, "key": spec.kv_width, "value": spec.kv_width}
    if spec.output_gate:
        qkv["output_gate"] = spec.query_width
    yield from _linear("qkv", qkv, hidden, format, spec.qkv_bias)
    yield from _linear("output", {"output": hidden}, spec.query_width, format, spec.output_bias)
    if spec.qk_norm:
        yield from (_vector(name, spec.head_dim) for name in ("query_norm", "key_norm"))


def _state(spec: GatedDeltaNet, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
    keys, values = spec.key_width, spec.value_width
    inputs = {"state_query": keys, "state_key": keys, "state_value": values, "state_gate": values}
    yield Weight("state_input", inputs, hidden, format)
    rates = {"write": spec.value_heads, "decay": spec.value_heads}
    yield Weight("state_rates", rates, hidden, floats, stays_float=True)
    yield Weight("state_output", {"state_output": hidden}, values, format)
    channels = {"convolution": spec.convolution_channels}
    yield Weight("convolution", channels, spec.convolution_width, FORMATS["float32"], stays_float=True)
    yield Weight("state_decay", {"log_rate": spec.value_heads, "step_offset": spec.value_heads})
    yield _vector("state_norm", spec.value_dim)


def _dense(spec: MLP, hidden: int, format: WeightFormat, prefix: str = "") -> Iterator[Weight]:
    if not spec.width:  # there are more ranks than groups
        return
    gate_up = {f"{prefix}gate": spec.width, f"{prefix}up": spec.width}
    yield from _linear("gate_up", gate_up, hidden, format, spec.bias)
    yield from _linear("down", {f"{prefix}down": hidden}, spec.width, format, spec.bias)


def _experts(spec: MoE, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
    scores = {"router": spec.count} | ({"shared_router": 1} if spec.shared_width else {})
    yield Weight("router", scores, hidden, floats, stays_float=True)
    for weight in _dense(MLP(spec.width if spec.held else 0), hidden, format, "expert_"):
        yield replace(
            weight, name=f"experts_{weight.name}", experts=spec.held, share_read=spec.active / spec.count
        )
    yield from _dense(MLP(spec.shared_width), hidden, format, "shared_")
