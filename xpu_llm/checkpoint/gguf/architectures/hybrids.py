"""The architectures with Mamba-2 or short convolutions, and Granite."""

from xpu_llm.checkpoint.gguf.settings import (
    Config,
    Settings,
    dense,
    experts,
    local_experts,
    rope_parameters,
    sigmoid_routing,
)


def _layer_types(settings: Settings, config: Config, other: str) -> list[str]:
    heads = settings.per_layer("attention.head_count_kv", config["num_hidden_layers"])
    return ["full_attention" if count else other for count in heads]


def _granite(settings: Settings, config: Config) -> Config:
    return dense(settings, config, "granite") | {
        "attention_bias": settings.has_tensor("attn_q.bias"),
        "attention_multiplier": settings.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1),
        "residual_multiplier": settings.number("residual_scale", 1),
        "logits_scaling": settings.number("logit_scale", 1),
    }


def _granite_moe(settings: Settings, config: Config) -> Config:
    """Without experts, its shared network has the names of a dense one."""
    own = _granite(settings, config) | {"model_type": "granitemoehybrid", "num_local_experts": 0}
    own["layer_types"] = _layer_types(settings, config, "linear_attention")
    own["position_embedding_type"] = "rope" if settings.flag("rope.scaling.finetuned", True) else "nope"
    settings.skip("expert_shared_feed_forward_length", "expert_used_count")
    if not settings.count("expert_count", 0, least=0):
        return own | {"shared_intermediate_size": settings.width("ffn_down")}
    has_shared = settings.has_tensor("ffn_down_shexp.weight")
    return (
        own
        | local_experts(settings)
        | {"shared_intermediate_size": (has_shared and settings.width("ffn_down_shexp")) or 0}
    )


def _granite_hybrid(settings: Settings, config: Config) -> Config:
    heads, width = settings.count("ssm.time_step_rank"), settings.count("ssm.inner_size")
    return _granite_moe(settings, config) | {
        "mamba_n_heads": heads,
        "mamba_d_head": width // heads,
        "mamba_expand": width // config["hidden_size"],
        "mamba_n_groups": settings.count("ssm.group_count"),
        "mamba_d_state": settings.count("ssm.state_size"),
        "mamba_d_conv": settings.count("ssm.conv_kernel"),
        "mamba_conv_bias": settings.has_tensor("ssm_conv1d.bias"),
        "mamba_proj_bias": settings.has_tensor("ssm_in.bias"),
    }


def _nemotron_h(settings: Settings, config: Config) -> Config:
    """A layer is only one of four things, which its tensors show."""
    signs = {"ssm_in": "linear_attention", "attn_q": "full_attention", "ffn_gate_inp": "moe"}
    kinds = [
        next((kind for name, kind in signs.items() if f"blk.{index}.{name}.weight" in settings.file), "mlp")
        for index in range(config["num_hidden_layers"])
    ]
    settings.skip("feed_forward_length", "rope.dimension_count", "rope.freq_base")  # it has no positions
    heads = settings.count("ssm.time_step_rank")
    own = {
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        "layer_norm_epsilon": config["rms_norm_eps"],
        "intermediate_size": settings.width("ffn_down") if "mlp" in kinds else 1,
        "mamba_num_heads": heads,
        "mamba_head_dim": settings.count("ssm.inner_size") // heads,
        "n_groups": settings.count("ssm.group_count"),
        "ssm_state_size": settings.count("ssm.state_size"),
        "conv_kernel": settings.count("ssm.conv_kernel"),
        "use_conv_bias": settings.has_tensor("ssm_conv1d.bias"),
        "use_bias": settings.has_tensor("ssm_in.bias"),
    }
    if "moe" not in kinds:
        return own
    settings.skip("expert_shared_count")
    found = experts(settings, has_shared=True)
    own["moe_shared_expert_intermediate_size"] = found.pop("shared_expert_intermediate_size")
    return own | {"n_routed_experts": found.pop("num_experts")} | found | sigmoid_routing(settings)


def _lfm2(settings: Settings, config: Config) -> Config:
    settings.skip("feed_forward_length")
    return {
        "model_type": "lfm2",
        "layer_types": _layer_types(settings, config, "conv"),
        "rope_parameters": rope_parameters(settings, config),
        "norm_eps": config["rms_norm_eps"],
        "intermediate_size": settings.width("ffn_down") if settings.has_tensor("ffn_down.weight") else 1,
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": settings.count("shortconv.l_cache"),
    }


def _lfm2_moe(settings: Settings, config: Config) -> Config:
    return (
        _lfm2(settings, config)
        | experts(settings)
        | sigmoid_routing(settings, renormalizes=True)
        | {
            "model_type": "lfm2_moe",
            "num_dense_layers": settings.count("leading_dense_block_count", 0, least=0),
            "use_expert_bias": settings.has_tensor("exp_probs_b.bias"),
        }
    )


ARCHITECTURES = {
    "granite": _granite,
    "granitemoe": _granite_moe,
    "granitehybrid": _granite_hybrid,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
}
