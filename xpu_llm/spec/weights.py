"""The weights of a model as the engine holds them. The memory table and the loader share this list."""

from collections.abc import Iterator
from dataclasses import replace

from xpu_llm.layers.layer import Layer
from xpu_llm.layers.weight import Weight, constant_weight, vector_weight
from xpu_llm.quant.formats import FORMATS, Precision
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ModelShard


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
    hidden, has_head = model.hidden_size, last and not model.pools
    is_head = has_head and model.tied_head and precision.head is None
    if first:
        yield Weight("embedding", {"embedding": vocab_rows}, hidden, precision.vocabulary, share_read=is_head)
    if first and model.norms_embedding:
        yield constant_weight("embedding_norm", hidden)
    if first and (encoder := model.encoder):
        for name, rows in (("positions", encoder.positions), ("token_types", encoder.token_types)):
            yield Weight(name, {name: rows}, hidden, FORMATS["float32"], share_read=0, stays_float=True)
        yield from (vector_weight(name, hidden) for name in ("embedding_norm", "embedding_norm_bias"))
    if first and (own := model.per_layer_input):
        rows = own.vocab_size if vocab_rows == model.vocab_size else vocab_rows
        table, projection = {"per_layer_embedding": rows}, {"per_layer_projection": own.all_width}
        format = precision.per_layer_embedding or precision.vocabulary
        yield Weight("per_layer_embedding", table, own.all_width, format, share_read=0)
        yield Weight("per_layer_projection", projection, hidden, FORMATS[precision.dtype], stays_float=True)
        yield vector_weight("per_layer_norm", own.width)
    if last and not model.encoder:
        yield vector_weight("final_norm", hidden)
    if has_head and not (first and is_head):
        yield Weight("head", {"head": vocab_rows}, hidden, precision.head or precision.vocabulary)


def layer_weights(layer: Layer, hidden: int, precision: Precision) -> Iterator[Weight]:
    weights = list(_in_stored_formats(layer, hidden, precision))
    sizes = [w.format.matrix_bytes(w.expert_stride, w.columns) for w in weights if w.experts and w.format]
    for weight in weights:
        if weight.experts:
            yield replace(weight, expert_bytes=max(sizes), cpu_rows=layer.cpu_experts * weight.expert_stride)
        else:
            yield replace(weight, cpu_rows=weight.rows) if layer.is_on_cpu else weight


def _in_stored_formats(layer: Layer, hidden: int, precision: Precision) -> Iterator[Weight]:
    floats, schemes = FORMATS[precision.dtype], dict(layer.schemes or ())
    chosen = dict(layer.formats)
    for weight in layer.weights(hidden, precision.layers, floats):
        if weight.format is None or weight.stays_float:
            yield weight
            continue
        usual = weight.format if layer.schemes is None else precision.rest or floats
        usual = chosen.get(weight.name, usual).at_width(weight.columns)
        if layer.schemes is None:
            yield replace(weight, format=usual)
            continue
        pieces = [
            replace(
                weight,
                name=f"{weight.name}.{part}",
                parts={part: rows},
                format=schemes[part].format if part in schemes else usual,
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
