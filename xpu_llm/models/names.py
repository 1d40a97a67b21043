"""What checkpoints call each part of a weight. Llama and Qwen2 agree."""

_MODULES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "mixer_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "output": "model.layers.{}.self_attn.o_proj",
    "feed_forward_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
}


def checkpoint_names(part: str, layer: int | None, tied_head: bool) -> list[str]:
    """The names under which a part may be stored, the usual one first."""
    kind = "bias" if part.endswith("_bias") else "weight"
    names = [f"{_MODULES[part.removesuffix('_bias')].format(layer)}.{kind}"]
    if part == "embedding" and tied_head:  # of two tied tensors a writer may keep either
        names.append(f"{_MODULES['head']}.weight")
    return names
