"""The tensors in which GGUF files keep each part of a weight."""

from functools import cache

_Holders = dict[str, tuple[str, ...]]

STATE_INPUTS = ("state_query", "state_key", "state_value", "state_gate")
# Each tensor with the parts that it may hold. A part lies in the first of its tensors that the file has.
_HOLDERS: _Holders = {
    "token_embd": ("embedding",),
    "output_norm": ("final_norm",),
    "output": ("head",),
    "attn_norm": ("mixer_norm",),
    "attn_q": ("query", "output_gate"),
    "attn_k": ("key",),
    "attn_v": ("value",),
    "attn_qkv": ("query", "key", "value", *STATE_INPUTS[:3]),
    "attn_q_norm": ("query_norm",),
    "attn_k_norm": ("key_norm",),
    "attn_output": ("output",),
    "attn_gate": ("state_gate",),
    "attn_qkv_gate": STATE_INPUTS,
    "ssm_in": STATE_INPUTS,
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
    "ffn_gate_inp": ("router", "router_norm"),
    "exp_probs_b": ("router_offsets",),
    "attn_sinks": ("sinks",),
    "attn_q_a": ("query_down",),
    "attn_q_a_norm": ("query_latent_norm",),
    "attn_q_b": ("query_up",),
    "attn_kv_a_mqa": ("latent",),
    "attn_kv_a_norm": ("latent_norm",),
    "attn_k_b": ("key_up",),
    "attn_v_b": ("value_up",),
    "ssm_d": ("skip",),
    "pre_ffw_norm_2": ("experts_norm",),
    "post_ffw_norm_1": ("shared_post_norm",),
    "post_ffw_norm_2": ("experts_post_norm",),
    "layer_output_scale": ("layer_scale",),
    "inp_gate": ("per_layer_gate",),
    "proj": ("per_layer_output",),
    "post_norm": ("per_layer_post_norm",),
    "per_layer_token_embd": ("per_layer_embedding",),
    "per_layer_model_proj": ("per_layer_projection",),
    "per_layer_proj_norm": ("per_layer_norm",),
    "nextn.enorm": ("mtp_embedding_norm",),
    "nextn.hnorm": ("mtp_hidden_norm",),
    "nextn.eh_proj": ("mtp_input",),
    "nextn.shared_head_norm": ("mtp_norm",),
    "nextn.post_projection": ("mtp_output",),
    "nextn.shared_head_head": ("mtp_vocabulary",),
    "ffn_gate_inp_shexp": ("shared_router",),
    **{
        f"ffn_{part}{ending}": (f"{kind}{part}",)
        for kind, ending in (("", ""), ("shared_", "_shexp"), ("expert_", "_exps"))
        for part in ("gate", "up", "down")
    },
    "ffn_down_exps": ("expert_down", "expert_scales"),
    "ffn_gate_up_exps": ("expert_gate", "expert_up"),
}
# The norm before the network has the name that others give the one after attention.
_LATE_NORM: _Holders = {"ffn_norm": (), "post_attention_norm": ("feed_forward_norm",)}
_FUSED_UP: _Holders = {"ffn_gate": (), "ffn_up": ("gate", "up")}
_DENSE_AS_SHARED: _Holders = {f"ffn_{part}": (part, f"shared_{part}") for part in ("gate", "up", "down")}
_MAMBA: _Holders = {"ssm_in": (*STATE_INPUTS, "decay"), "attn_qkv": (), "attn_gate": (), "ssm_alpha": ()}
_NEMOTRON: _Holders = _MAMBA | {"attn_norm": ("mixer_norm", "feed_forward_norm")}
_LFM2: _Holders = {
    "token_embd_norm": ("final_norm",),
    "shortconv.in_proj": ("write", "state_gate", "state_value"),
    "shortconv.conv": ("convolution",),
    "shortconv.out_proj": ("state_output",),
}
_OWN_HOLDERS: dict[str, _Holders] = {
    **dict.fromkeys(("phi3", "glm4"), _FUSED_UP),
    **dict.fromkeys(("qwen3next", "qwen35", "qwen35moe", "glm4moe"), _LATE_NORM),
    "gpt-oss": _LATE_NORM | {"ffn_gate_up_exps": ()},  # there its rows could take turns
    "gemma4": _DENSE_AS_SHARED,
    "muse-glimmer": {"attn_q": ("query",), "attn_gate": ("output_gate",)},
    "deepseek2": {"attn_kv_b": ("key_up", "value_up")},
    "granitemoe": _DENSE_AS_SHARED,
    "granitehybrid": _DENSE_AS_SHARED | _MAMBA,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON),
    **dict.fromkeys(("lfm2", "lfm2moe"), _LFM2),
}
_SUFFIXES = {
    **dict.fromkeys(("log_rate", "skip"), ""),
    **dict.fromkeys(("step_offset", "router_offsets"), ".bias"),
    **dict.fromkeys(("router_norm", "expert_scales"), ".scale"),
}
# Some layers have these and do not use them: Gemma's that share keys and values, and see `_muse_glimmer`.
UNUSED = {
    "gemma4": ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"),
    "muse-glimmer": ("attn_q_norm.weight", "attn_k_norm.weight"),
}


@cache
def holders_of(architecture: str, part: str) -> _Holders:
    """Those in which a part may lie, the usual one first."""
    own = _OWN_HOLDERS.get(architecture, {})
    holders = own | {name: parts for name, parts in _HOLDERS.items() if name not in own}
    return {name: parts for name, parts in holders.items() if part.removesuffix("_bias") in parts}


def tensor_name(layer: int | None, holder: str, part: str) -> str:
    suffix = _SUFFIXES.get(part, ".bias" if part.endswith("_bias") else ".weight")
    return holder + suffix if layer is None else f"blk.{layer}.{holder}{suffix}"
