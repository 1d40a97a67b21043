"""Where in a GGUF file's tensors the rows of each part of a weight lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import GgufFile, GgufTensor
from xpu_llm.checkpoint.gguf.settings import ROPE_TENSORS, architecture_of
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.weight import Weight, rows_before
from xpu_llm.quant.formats import BLOCK_COLUMNS, FORMATS
from xpu_llm.spec.model import ModelSpec

_STATE_INPUTS = ("state_query", "state_key", "state_value", "state_gate")
# Each tensor with the parts that it may hold. A part lies in the first of its tensors that the file has.
_HOLDERS = {
    "token_embd": ("embedding",),
    "output_norm": ("final_norm",),
    "output": ("head",),
    "attn_norm": ("mixer_norm",),
    "attn_q": ("query", "output_gate"),
    "attn_k": ("key",),
    "attn_v": ("value",),
    "attn_qkv": ("query", "key", "value", *_STATE_INPUTS[:3]),
    "attn_q_norm": ("query_norm",),
    "attn_k_norm": ("key_norm",),
    "attn_output": ("output",),
    "attn_gate": ("state_gate",),
    "attn_qkv_gate": _STATE_INPUTS,
    "ssm_in": _STATE_INPUTS,
    "ssm_beta": ("write",),
    "ssm_alpha": ("decay",),
    "ssm_beta_alpha": ("write", "decay"),
    "ssm_ba": ("write", "decay"),
    "ssm_conv1d": ("convolution",),
    "ssm_a": ("log_rate",),
    "ssm_dt": ("step_offset",),
    "ssm_norm": ("state_norm",),
    "ssm_out": ("state_output",),
    "post_attention_norm": ("mixer_post_norm",),
    "ffn_norm": ("feed_forward_norm",),
    "post_ffw_norm": ("feed_forward_post_norm",),
    "ffn_gate_inp": ("router",),
    "ffn_gate_inp_shexp": ("shared_router",),
    **{
        f"ffn_{part}{ending}": (f"{kind}{part}",)
        for kind, ending in (("", ""), ("shared_", "_shexp"), ("expert_", "_exps"))
        for part in ("gate", "up", "down")
    },
    "ffn_gate_up_exps": ("expert_gate", "expert_up"),
}
_HYBRID_HOLDERS = {"ffn_norm": (), "post_attention_norm": ("feed_forward_norm",)}
_OWN_HOLDERS: dict[str, dict[str, tuple[str, ...]]] = {
    "phi3": {"ffn_gate": (), "ffn_up": ("gate", "up")},
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe"), _HYBRID_HOLDERS),
}
_FUSED_BY_HEAD = ("attn_q", "ssm_in", "ssm_ba")  # in the others one part follows the other
_SUFFIXES = {"log_rate": "", "step_offset": ".bias"}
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


# By a layer's index, or None beside the layers, and the name of a part.
Places = dict[tuple[int | None, str], Place]


def find_places(file: GgufFile, model: ModelSpec) -> Places:
    """Every tensor must have the shape that the settings imply, and none may be left over."""
    architecture = architecture_of(file)
    holders, candidates = _HOLDERS | _OWN_HOLDERS.get(architecture, {}), dict[str, list[str]]()
    for holder, parts in holders.items():
        for part in parts:
            candidates.setdefault(part, []).append(holder)
    places: Places = {}
    for layer, weight in _weights(model):
        mixer = None if layer is None else model.layers[layer].mixer
        for part in weight.parts:
            bare = part.removesuffix("_bias")
            names = {holder: _tensor_name(layer, holder, part) for holder in candidates[bare]}
            holder = next((holder for holder, name in names.items() if name in file), candidates[bare][0])
            fused = {p: n for p, n in weight.parts.items() if p.removesuffix("_bias") in holders[holder]}
            total, heads = sum(fused.values()), 1
            if holder in _FUSED_BY_HEAD and mixer is not None:
                heads = mixer.fused_heads
            tensor = _checked(file, names[holder], weight, total)
            rows = rows_before(fused, part) // heads, fused[part] // heads, total // heads
            swaps = _row_swap(architecture, mixer, bare), _column_swap(architecture, mixer, bare, tensor)
            places[layer, part] = Place(weight, tensor, *rows, total, *swaps)
    _reject_unused(file, len(model.layers), places)
    return places


def _weights(model: ModelSpec) -> Iterator[tuple[int | None, Weight]]:
    floats, hidden = FORMATS["float32"], model.hidden_size
    for name in ("embedding",) if model.tied_head else ("embedding", "head"):
        yield None, Weight(name, {name: model.vocab_size}, hidden, floats)
    yield None, Weight("final_norm", {"final_norm": hidden})
    for index, layer in enumerate(model.layers):
        yield from ((index, weight) for weight in layer.weights(hidden, floats, floats))


def _tensor_name(layer: int | None, holder: str, part: str) -> str:
    suffix = _SUFFIXES.get(part, ".bias" if part.endswith("_bias") else ".weight")
    return holder + suffix if layer is None else f"blk.{layer}.{holder}{suffix}"


def _checked(file: GgufFile, name: str, weight: Weight, rows: int) -> GgufTensor:
    tensor = file.tensor(name)
    # Writers differ in whether they keep an axis of one.
    shape = [size for size in (weight.experts or 1, rows, weight.columns) if size != 1]
    if [size for size in tensor.shape if size != 1] != shape:
        raise InputError(
            f"{name} in {file.path} has the shape {list(tensor.shape)}, but the settings imply {shape}."
        )
    if weight.format is None and tensor.type.scheme is not None:
        raise InputError(f"{name} in {file.path} is {tensor.type.name}, but a vector must be in floats.")
    return tensor


def _row_swap(architecture: str, mixer: Any, part: str) -> Swap | None:
    """A part's name says which kind of layer it belongs to."""
    # llama.cpp turns a Llama's neighbouring dimensions together, and transformers a head's two halves.
    if architecture == "llama" and part in ("query", "key"):
        return Swap(2, mixer.head_dim // 2)
    if part == "convolution" and _deals_out_heads(architecture, mixer):
        return _value_heads(mixer, mixer.value_dim, first=2 * mixer.key_width)
    if part in _BY_VALUE_HEAD and _deals_out_heads(architecture, mixer):
        return _value_heads(mixer, mixer.value_dim if part in _STATE_INPUTS else 1)
    return None


def _column_swap(architecture: str, mixer: Any, part: str, tensor: GgufTensor) -> Swap | None:
    if part != "state_output" or not _deals_out_heads(architecture, mixer):
        return None
    if tensor.type.scheme is not None and mixer.value_dim % BLOCK_COLUMNS:
        raise InputError(
            f"{tensor.name} is {tensor.type.name} with heads of {mixer.value_dim} columns, "
            f"which is not supported. They must be a multiple of {BLOCK_COLUMNS}."
        )
    return _value_heads(mixer, 1)


def _deals_out_heads(architecture: str, mixer: GatedDeltaNet) -> bool:
    """Whether value heads go to the key heads in turn. In transformers a key head's lie together."""
    return architecture in ("qwen35", "qwen35moe") and mixer.value_heads != mixer.key_heads


def _value_heads(mixer: GatedDeltaNet, unit: int, first: int = 0) -> Swap:
    return Swap(mixer.key_heads, mixer.value_heads // mixer.key_heads, unit, first)


def _reject_unused(file: GgufFile, layers: int, places: Places) -> None:
    architecture = architecture_of(file)
    used = {place.tensor.name for place in places.values()}.union(ROPE_TENSORS.get(architecture, ()))
    blocks = file.settings.count(f"{architecture}.block_count")
    drafting = tuple(f"blk.{index}." for index in range(layers, blocks))
    for name in (*file.tensors, *file.unreadable):
        if name not in used and not name.startswith(drafting):
            raise InputError(
                f"{file.path} has the tensor {name}, which is not supported in a {architecture} model "
                "with these settings."
            )
