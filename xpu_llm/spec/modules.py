"""The modules in which checkpoints keep each part of a weight. A family lists those in which it differs."""

from dataclasses import dataclass
from functools import cache

from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec

_BESIDE_LAYERS = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "per_layer_embedding": "embed_tokens_per_layer",
    "per_layer_projection": "per_layer_model_projection",
    "per_layer_norm": "per_layer_projection_norm",
}
HEAD = "lm_head"
IN_LAYERS = {
    "mixer_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "output_gate": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "sinks": "self_attn.sinks",
    "query_down": "self_attn.q_a_proj",
    "query_latent_norm": "self_attn.q_a_layernorm",
    "query_up": "self_attn.q_b_proj",
    "latent": "self_attn.kv_a_proj_with_mqa",
    "latent_norm": "self_attn.kv_a_layernorm",
    **dict.fromkeys(("key_up", "value_up"), "self_attn.kv_b_proj"),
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
    "per_layer_gate": "per_layer_input_gate",
    "per_layer_output": "per_layer_projection",
    "per_layer_post_norm": "post_per_layer_input_norm",
    "layer_scale": "layer_scalar",
    "router": "mlp.gate",
    "router_offsets": "mlp.gate.e_score_correction_bias",
    "shared_router": "mlp.shared_expert_gate",
    **{
        f"{kind}{part}": f"{module}.{part}_proj"
        for kind, module in (("", "mlp"), ("shared_", "mlp.shared_expert"), ("expert_", "mlp.experts.{}"))
        for part in ("gate", "up", "down")
    },
}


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
    Prefix("backbone."),  # Nemotron's
)
POOLING_PREFIXES = (Prefix(""), Prefix("bert."), Prefix("roberta."))


@cache
def modules_of(family: str) -> dict[str, str]:
    """By part. An expert's number goes into the braces."""
    return _BESIDE_LAYERS | IN_LAYERS | FAMILIES[family].modules


def home_of(model: ModelSpec, layer: int, part: str, prefix: Prefix) -> str:
    """What comes before the module of a layer's part."""
    if (names := FAMILIES[model.family].mtp) is None or layer < len(model.layers):
        return f"{prefix.body}{FAMILIES[model.family].layers_home}.{layer}."
    home = names.ends if part.startswith("mtp_") else names.layer
    return home.format(body=prefix.body, index=layer, own=layer - len(model.layers))


EMBEDDINGS = tuple(
    {modules_of(family)[part] for family in FAMILIES for part in ("embedding", "per_layer_embedding")}
)


def spellings(module: str) -> list[str]:
    """Its name under each of the prefixes: a config may use another than its tensors do."""
    if module.rpartition(".")[2] == HEAD:
        return list(dict.fromkeys(prefix.head + HEAD for prefix in PREFIXES))
    own = max((prefix.body for prefix in PREFIXES if module.startswith(prefix.body)), key=len, default="")
    return [prefix.body + module.removeprefix(own) for prefix in PREFIXES]
