"""The formats in which a model's layers are saved. Other tools' models may fit no saved folder."""

from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn

from xpu_llm.base.errors import InputError
from xpu_llm.lowbit.convert import head_of
from xpu_llm.lowbit.layers import LowBitEmbedding, LowBitLayer, LowBitLinear
from xpu_llm.quant.codecs import converted
from xpu_llm.quant.formats import WeightFormat, vocabulary_format
from xpu_llm.quant.stored_formats import in_small_groups


def saved_formats(model: nn.Module, layers: Mapping[str, LowBitLayer]) -> dict[str, WeightFormat]:
    """By layer. Raises unless the server, too, would read the values that the model holds."""
    if reordered := next((name for name, layer in layers.items() if layer.packed.order is not None), None):
        _refuse(
            f"{reordered} has its columns in activation order (desc_act), which a saved model cannot have"
        )
    formats = {name: _savable(layer.packed.format) for name, layer in layers.items()}
    if not getattr(model, "is_ready_quantized", False):
        return formats
    if experts := next((name for name, _ in model.named_parameters() if ".experts." in name), None):
        _refuse(f"{experts} is held in floats, which the server would round again")
    head = head_of(model)
    inner = {
        n: formats[n] for n, layer in layers.items() if isinstance(layer, LowBitLinear) and layer is not head
    }
    finest = min((inner or formats).values(), key=lambda format: format.group_size or 0)
    if other := next((name for name, format in inner.items() if format.name != finest.name), None):
        _refuse(f"{other} is {inner[other].name} and others are {finest.name}, but a folder has one format")
    vocabulary = vocabulary_format(finest)
    # Beside a float head, or layers in floats, the server expands an embedding of any format.
    if isinstance(head, LowBitLayer) and vocabulary.group_size is not None:
        for name, layer in layers.items():
            if isinstance(layer, LowBitEmbedding) and formats[name] != vocabulary:
                _refuse(f"{name} is {formats[name].name}, but a saved embedding is {vocabulary.name}")
    return formats | dict.fromkeys(inner, finest)


def _savable(format: WeightFormat) -> WeightFormat:
    """A folder has no super-blocks. Three types lose next to nothing without them."""
    if format.is_only_stored and format.name not in ("Q4_K", "Q5_K", "Q6_K"):
        _refuse(f"it has weights in {format.name}, which a saved model cannot have")
    return in_small_groups(format)


def regrouped(encoded: Tensor, held: WeightFormat, wanted: WeightFormat, columns: int) -> Tensor:
    """Canonical bytes in smaller groups, each with a copy of its scale, so that no value changes."""
    if held.super_block:
        return converted(encoded, held, wanted, columns)
    if held == wanted or held.group_size is None or wanted.group_size is None:
        return encoded
    pieces = held.group_size // wanted.group_size
    groups = encoded.view(len(encoded), -1, held.row_bytes(held.group_size))
    scales = groups[:, :, None, : held.group_bytes].expand(-1, -1, pieces, -1)
    codes = groups[:, :, held.group_bytes :].unflatten(2, (pieces, -1))
    return torch.cat([scales, codes], dim=3).flatten(1)[:, : wanted.row_bytes(columns)]


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"This model cannot be saved: {reason}. Nothing was written. "
        "Keep the checkpoint that it came from, which from_pretrained and the server open as it is."
    )
