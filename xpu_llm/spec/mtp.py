"""The layers of an MTP head, and the formats in which they are held."""

from dataclasses import replace

from xpu_llm.base.errors import InputError
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mtp import MtpInput, MtpOutput
from xpu_llm.quant.formats import FORMATS, SYM_INT4, SYM_INT8, Precision
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec

_FEW_BITS = 6


def as_mtp_layer(layer: Layer, hidden: int) -> Layer:
    """A head that is one more layer of the model's own kind."""
    return replace(layer, mtp_ends=(MtpInput(hidden), MtpOutput(hidden)), is_mtp=True)


def own_layers(holder: ModelSpec, model: ModelSpec) -> tuple[Layer, ...]:
    """Those that the config of `holder` names. That may be the model's original, or the model itself."""
    shapes = [(FAMILIES[m.family].mtp, len(m.layers), m.hidden_size, m.vocab_size) for m in (holder, model)]
    if holder.named_mtp and shapes[0] != shapes[1]:
        raise InputError(
            f"it is for a {holder.family} of {len(holder.layers)} layers and width {holder.hidden_size}, "
            f"and this is a {model.family} of {len(model.layers)} layers and width {model.hidden_size}."
        )
    return holder.named_mtp


def assistant_layers(assistant: ModelSpec, model_width: int, model: ModelSpec) -> tuple[Layer, ...]:
    """Gemma 4's drafter. Its layers have only queries, and read the model's last cache of their kind."""
    if (model.family, model.hidden_size, model.vocab_size) != ("gemma4", model_width, assistant.vocab_size):
        raise InputError(
            f"it drafts for a Gemma 4 of width {model_width} with {assistant.vocab_size} tokens, and this "
            f"is a {model.family} of width {model.hidden_size} with {model.vocab_size}."
        )
    if assistant.hidden_size > model_width:
        raise InputError("it is wider than the model.")
    layers = [
        replace(layer, mixer=_reading(layer.mixer, model), is_mtp=True, width=assistant.hidden_size)
        for layer in assistant.layers
    ]
    layers[0] = replace(layers[0], mtp_ends=(MtpInput(model_width, has_norms=False),))
    output = MtpOutput(model_width, model.vocab_size)
    return (*layers[:-1], replace(layers[-1], mtp_ends=(*layers[-1].mtp_ends, output)))


def _reading(own: object, model: ModelSpec) -> Attention:
    assert isinstance(own, Attention)
    for index, layer in reversed(list(enumerate(model.layers))):
        if (
            isinstance(other := layer.mixer, Attention)
            and other.stores
            and bool(other.window) == bool(own.window)
        ):
            if (own.head_dim, own.rope) != (other.head_dim, other.rope) or own.query_heads % other.kv_heads:
                raise InputError(f"its attention does not suit the keys of the model's layer {index}.")
            window = other.window and max(2, other.window) - 1
            return replace(own, kv_heads=other.kv_heads, window=window, shared_layer=index, lags=True)
    raise InputError("the model lacks a kind of attention that it reads.")


def in_drafting_formats(layer: Layer, hidden: int, precision: Precision) -> Layer:
    """Its errors cannot reach the reply, so what it has in floats gets few bits if the model has."""
    usual = precision.rest or precision.layers
    if usual.group_size is not None:
        usual = SYM_INT4 if usual.bits < _FEW_BITS else SYM_INT8
    names = (weight.name for weight in layer.weights(hidden, usual, FORMATS[precision.dtype]))
    return replace(layer, formats=tuple((name, usual) for name in names))
