"""Works a checkpoint's schemes into its model's spec, which the plan and the loader share."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from xpu_llm.checkpoint.quantized.methods import Ours, Quantization
from xpu_llm.layers.layer import Layer
from xpu_llm.quant.formats import FORMATS, StoredFormats, WeightFormat
from xpu_llm.quant.schemes import Scheme
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import HEAD, Prefix, modules_of

# From a layer's index, or None beside the layers, and the name of a part. None: it is stored in floats.
SchemeOf = Callable[[int | None, str], Scheme | None]


def as_configured(model: ModelSpec, quantization: Quantization) -> ModelSpec:
    body, modules = Prefix().body, modules_of(model.family)

    def scheme_of(layer: int | None, part: str) -> Scheme | None:
        if layer is None:
            return quantization.scheme_of(HEAD if part == "head" else body + modules[part])
        # The experts of a layer share a matrix, so the first speaks for all. The loader checks the others.
        return quantization.scheme_of(f"{body}layers.{layer}.{modules[part].format(0)}")

    model = with_schemes(model, quantization.method, scheme_of)
    assert model.stored is not None
    if isinstance(quantization, Ours):
        return replace(model, stored=quantization.formats)
    return replace(
        model,
        stored=replace(model.stored, also_called=quantization.also_called),
        unsupported=(*model.unsupported, *quantization.unsupported),
    )


def with_schemes(model: ModelSpec, method: str, scheme_of: SchemeOf) -> ModelSpec:
    hidden = model.hidden_size
    layers = tuple(
        layer_with_schemes(layer, index, hidden, scheme_of) for index, layer in enumerate(model.layers)
    )
    embedding = _in_one_piece([scheme_of(None, "embedding")], hidden)
    head = None if model.tied_head else _in_one_piece([scheme_of(None, "head")], hidden)
    counts = Counter(scheme.format for layer in layers for _, scheme in layer.schemes or ())
    commonest = max(counts, key=lambda format: (counts[format], repr(format)), default=FORMATS[model.dtype])
    converted = tuple(scheme.conversion() for scheme in (embedding, head) if scheme and scheme.is_converted)
    stored = StoredFormats(commonest, _format(head), method, _format(embedding), converted)
    if own := model.per_layer_input:
        table = _in_one_piece([scheme_of(None, "per_layer_embedding")], own.all_width)
        stored = replace(stored, per_layer_embedding=_format(table))
    has_float_head = embedding is not None and head is None and not model.tied_head
    return replace(model, layers=layers, stored=replace(stored, has_float_head=has_float_head))


def _format(scheme: Scheme | None) -> WeightFormat | None:
    return None if scheme is None else scheme.format


def conversions(model: ModelSpec, layers: Iterable[Layer]) -> list[str]:
    """What is held in a wider format than it is stored in, given the ranks' slices of the layers."""
    schemes = {scheme for layer in layers for _, scheme in layer.schemes or ()}
    beside = model.stored.converted if model.stored else ()
    return sorted({*beside, *(scheme.conversion() for scheme in schemes if scheme.is_converted)})


def layer_with_schemes(layer: Layer, index: int, hidden: int, scheme_of: SchemeOf) -> Layer:
    held: dict[str, Scheme | None] = {}
    for weight in layer.weights(hidden, FORMATS["float32"], FORMATS["float32"]):
        if weight.format is None or weight.stays_float:
            continue
        stored = {part: scheme_of(index, part) for part in weight.parts}
        if weight.experts:
            held |= dict.fromkeys(stored, _in_one_piece(list(stored.values()), weight.columns))
        else:
            held |= {part: scheme and scheme.at_width(weight.columns) for part, scheme in stored.items()}
    return replace(layer, schemes=frozenset((part, scheme) for part, scheme in held.items() if scheme))


def _in_one_piece(stored: Sequence[Scheme | None], columns: int) -> Scheme | None:
    """For a matrix whose op takes one format, and its columns in their own order."""
    schemes = [scheme.at_width(columns) for scheme in stored if scheme]
    if len(schemes) < len(stored):
        return replace(schemes[0].widened(), format=FORMATS["float16"]) if schemes else None
    if any(scheme.is_permuted for scheme in schemes):
        schemes = [replace(scheme, name=f"{scheme.name} in activation order").widened() for scheme in schemes]
    if len({scheme.format for scheme in schemes}) > 1:
        return max((scheme.widened() for scheme in schemes), key=lambda scheme: scheme.format.bits)
    return max(schemes, key=lambda scheme: scheme.is_converted)
