"""Where in a GGUF file's tensors the rows of each part of a weight lie."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.architectures import architecture_of
from xpu_llm.checkpoint.gguf.file import GgufFile, GgufTensor
from xpu_llm.checkpoint.gguf.settings import ROPE_TENSORS
from xpu_llm.checkpoint.gguf.tensor_names import STATE_INPUTS, UNUSED, holders_of, tensor_name
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.weight import Weight, rows_before
from xpu_llm.quant.formats import FORMATS, RequestedPrecision
from xpu_llm.quant.schemes import Scheme
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import end_weights

_FUSED_BY_HEAD = ("attn_q", "ssm_in", "ssm_ba")  # in the others, and in Mamba's, one part follows the other
# llama.cpp turns their heads' neighbouring dimensions together, and transformers a head's two halves.
_TURN_NEIGHBOURS = ("llama", "mistral3", "smollm3", "muse-glimmer", "granite", "nemotron_h")
_BY_VALUE_HEAD = ("state_value", "state_gate", "write", "decay", "log_rate", "step_offset")


@dataclass(frozen=True, slots=True)
class Swap:
    """From `first` on, what transformers indexes as [.., outer, inner, unit] is [.., inner, outer, unit]."""

    outer: int
    inner: int
    unit: int = 1
    first: int = 0


@dataclass(frozen=True, slots=True)
class Place:
    """A part's rows in a tensor: runs of `length`, the first at `first` and `stride` apart."""

    weight: Weight
    tensor: GgufTensor
    first: int
    length: int
    stride: int
    expert_rows: int  # from one expert to the next
    row_swap: Swap | None
    column_swap: Swap | None

    @property
    def scheme(self) -> Scheme | None:
        """Heads that share a group of columns cannot change places, so their inputs do."""
        scheme, swap = self.tensor.type.scheme, self.column_swap
        if (
            scheme
            and swap
            and self.weight.columns // (swap.outer * swap.inner) % (scheme.format.group_size or 1)
        ):
            return replace(scheme, is_permuted=True)
        return scheme


# By a layer's index, or None beside the layers, and the name of a part.
Places = dict[tuple[int | None, str], Place]


def find_places(file: GgufFile, model: ModelSpec) -> Places:
    """Every tensor must have the shape that the settings imply, and none may be left over."""
    floats = RequestedPrecision().resolve("float32")
    ends = [(None, weight) for weight in end_weights(model, floats, model.vocab_size, True, True)]
    places = _places(file, model, [*ends, *_layer_weights(model, range(len(model.layers)))], 0)
    _reject_unused(file, len(model.layers), places)
    return places


def mtp_places(file: GgufFile, model: ModelSpec, first_block: int) -> Places:
    layers = range(len(model.layers), len(model.all_layers))
    return _places(file, model, _layer_weights(model, layers), first_block - layers.start)


def _places(
    file: GgufFile, model: ModelSpec, weights: Iterable[tuple[int | None, Weight]], block_offset: int
) -> Places:
    architecture, places = architecture_of(file), Places()
    for layer, weight in ((layer, weight) for layer, weight in weights if weight.constant is None):
        mixer = None if layer is None else model.all_layers[layer].mixer
        block = None if layer is None else layer + block_offset
        for part in weight.parts:
            bare, holders = part.removesuffix("_bias"), holders_of(architecture, part)
            names = {holder: tensor_name(block, holder, part) for holder in holders}
            holder = next((holder for holder, name in names.items() if name in file), next(iter(names)))
            if holder == "attn_kv_b":
                places[layer, part] = _in_kv_b(file, names[holder], weight, mixer)
                continue
            fused = {p: n for p, n in weight.parts.items() if p.removesuffix("_bias") in holders[holder]}
            total, heads = sum(fused.values()), 1
            if holder in _FUSED_BY_HEAD and len(fused) > 1 and mixer and not isinstance(mixer, Mamba2):
                heads = mixer.fused_heads
            tensor = _checked(file, names[holder], weight, total)
            rows = rows_before(fused, part) // heads, fused[part] // heads, total // heads
            column_swap = (
                _value_heads(mixer, 1) if bare == "state_output" and _deals_out_heads(file, mixer) else None
            )
            places[layer, part] = Place(
                weight, tensor, *rows, total, _row_swap(file, mixer, bare), column_swap
            )
    return places


def _layer_weights(model: ModelSpec, layers: range) -> Iterator[tuple[int, Weight]]:
    floats = FORMATS["float32"]
    return (
        (i, weight)
        for i in layers
        for weight in model.all_layers[i].weights(model.hidden_size, floats, floats)
    )


def _in_kv_b(file: GgufFile, name: str, weight: Weight, mixer: Any) -> Place:
    """Older files have transformers' tensor."""
    rows = mixer.key_dim + mixer.value_dim
    whole = Weight("kv_b", {"kv_b": mixer.heads * rows}, mixer.latent_dim, weight.format, stays_float=True)
    return Place(whole, _checked(file, name, whole, whole.rows), 0, whole.rows, whole.rows, 0, None, None)


def _checked(file: GgufFile, name: str, weight: Weight, rows: int) -> GgufTensor:
    tensor = file.tensor(name)
    # Writers differ in whether they keep an axis of one, and some fold a vector.
    shape = [size for size in (weight.experts or weight.heads or 1, rows, weight.columns) if size != 1]
    found = [size for size in tensor.shape if size != 1]
    if found != shape and not (weight.format is None and [math.prod(found)] == shape):
        raise InputError(
            f"{name} in {file.path} has the shape {list(tensor.shape)}, but the settings imply {shape}."
        )
    if tensor.type.scheme is not None and (weight.format is None or tensor.shape[-1] != weight.columns):
        raise InputError(f"{name} in {file.path} is {tensor.type.name}, but a vector must be in floats.")
    return tensor


def _row_swap(file: GgufFile, mixer: Any, part: str) -> Swap | None:
    """A part's name says which kind of layer it belongs to."""
    architecture = architecture_of(file)
    if part in ("query", "key") and architecture.startswith(_TURN_NEIGHBOURS) and architecture != "llama4":
        return Swap(2, mixer.head_dim // 2)
    if part == "convolution" and _deals_out_heads(file, mixer):
        return _value_heads(mixer, mixer.value_dim, first=2 * mixer.key_width)
    if part in _BY_VALUE_HEAD and _deals_out_heads(file, mixer):
        return _value_heads(mixer, mixer.value_dim if part in STATE_INPUTS else 1)
    return None


def _deals_out_heads(file: GgufFile, mixer: Any) -> bool:
    """Whether value heads go to the key heads in turn. In transformers a key head's lie together."""
    architecture = architecture_of(file)
    is_dealt = file.settings.flag(f"{architecture}.ssm.v_head_reordered", architecture.startswith("qwen35"))
    return is_dealt and isinstance(mixer, GatedDeltaNet) and mixer.value_heads != mixer.key_heads


def _value_heads(mixer: Any, unit: int, first: int = 0) -> Swap:
    return Swap(mixer.key_heads, mixer.value_heads // mixer.key_heads, unit, first)


def _reject_unused(file: GgufFile, layers: int, places: Places) -> None:
    architecture = architecture_of(file)
    used = {place.tensor.name for place in places.values()}
    blocks = file.settings.count(f"{architecture}.block_count")
    drafting = tuple(f"blk.{index}." for index in range(layers, blocks))
    spare = (*ROPE_TENSORS.get(architecture, ()), *UNUSED.get(architecture, ()))
    for name, tensor in (dict.fromkeys(file.unreadable) | file.tensors).items():
        if not ((tensor and tensor.name in used) or name.startswith(drafting) or name.endswith(spare)):
            raise InputError(
                f"{file.path} has the tensor {name}, which is not supported in a {architecture} model "
                "with these settings."
            )
