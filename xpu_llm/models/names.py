"""Where checkpoints keep each part of a weight. A family lists the modules in which it differs."""

from collections.abc import Iterator
from dataclasses import dataclass

from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import Attention, ModelSpec
from xpu_llm.spec.weights import Weight

_BESIDE_LAYERS = {"embedding": "embed_tokens", "final_norm": "norm"}
_IN_LAYERS = {
    "mixer_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "output_gate": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    **dict.fromkeys(("state_query", "state_key", "state_value"), "linear_attn.in_proj_qkv"),
    "state_gate": "linear_attn.in_proj_z",
    "write": "linear_attn.in_proj_b",
    "decay": "linear_attn.in_proj_a",
    "convolution": "linear_attn.conv1d",
    "log_rate": "linear_attn.A_log",
    "step_offset": "linear_attn.dt_bias",
    "state_norm": "linear_attn.norm",
    "state_output": "linear_attn.out_proj",
    "mixer_post_norm": "post_attention_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward_post_norm": "post_feedforward_layernorm",
    "router": "mlp.gate",
    "shared_router": "mlp.shared_expert_gate",
    **{
        f"{kind}{part}": f"{module}.{part}_proj"
        for kind, module in (("", "mlp"), ("shared_", "mlp.shared_expert"), ("expert_", "mlp.experts.{}"))
        for part in ("gate", "up", "down")
    },
}
_BARE_PARAMETERS = ("log_rate", "step_offset")
# Their parts alternate, head by head. In other fused modules one part follows the other.
_FUSED_BY_HEAD = ("self_attn.q_proj", "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")
_ALL_EXPERTS = {"experts_gate_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}


@dataclass(frozen=True)
class Prefix:
    """Of the text model's tensors, and of its head."""

    body: str = "model."
    head: str = ""


# Beside a vision tower the text model lies deeper, and where has changed between versions of transformers.
PREFIXES = (
    Prefix(),
    Prefix("model.language_model."),
    Prefix("language_model.model.", "language_model."),
    Prefix("model.text_model."),
)


@dataclass(frozen=True, slots=True)
class Source:
    """A part's rows in a stored tensor: `runs` of equal length, the first at `first` and `stride` apart."""

    name: str
    shape: tuple[int, ...]
    first: int = 0
    runs: int = 1
    stride: int = 0


def sources(model: ModelSpec, weight: Weight, part: str, expert: int, prefix: Prefix) -> Iterator[Source]:
    """Where a part may be stored, the usual place first."""
    columns = () if weight.format is None else (weight.columns,)
    if weight.layer is None:
        for stored in _stand_ins(model, part):
            module = f"{prefix.head}lm_head" if stored == "head" else prefix.body + _BESIDE_LAYERS[stored]
            yield Source(f"{module}.weight", (weight.rows, *columns))
        return
    layer, modules = f"{prefix.body}layers.{weight.layer}.", _IN_LAYERS | FAMILIES[model.family].modules
    module = modules[part.removesuffix("_bias")]
    fused = {p: rows for p, rows in weight.parts.items() if modules[p.removesuffix("_bias")] == module}
    total, heads = sum(fused.values()), 1
    if module in _FUSED_BY_HEAD and len(fused) > 1:
        mixer = model.layers[weight.layer].mixer
        heads = mixer.query_heads if isinstance(mixer, Attention) else mixer.key_heads
    suffix = "" if part in _BARE_PARAMETERS else ".bias" if part.endswith("_bias") else ".weight"
    shape = (total, 1, *columns) if part == "convolution" else (total, *columns)
    first = rows_before(fused, part) // heads
    yield Source(layer + module.format(expert) + suffix, shape, first, heads, total // heads)
    # As transformers holds a model in memory, which newer checkpoints follow.
    if part == "router" and module != _IN_LAYERS[part]:
        yield Source(f"{layer}{_IN_LAYERS[part]}.weight", shape)
    if weight.experts:
        first = expert * weight.rows + rows_before(weight.parts, part)
        yield Source(layer + _ALL_EXPERTS[weight.name], (weight.experts, weight.rows, *columns), first)


def rows_before(parts: dict[str, int], part: str) -> int:
    return sum(list(parts.values())[: list(parts).index(part)])


def _stand_ins(model: ModelSpec, part: str) -> tuple[str, ...]:
    if part == "embedding" and model.tied_head:  # of two tied tensors a writer may keep either
        return part, "head"
    return (part, "embedding") if part == "head" and model.head_may_be_embedding else (part,)
