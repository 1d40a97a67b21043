"""DeepSeek-V3, and GLM."""

from xpu_llm.checkpoint.gguf.settings import (
    Config,
    Settings,
    dense,
    experts,
    has_attention_bias,
    sigmoid_routing,
)


def _routed(settings: Settings, config: Config) -> Config:
    """The tensors show which layers are dense more surely than the settings do."""
    found, layers = experts(settings), range(config["num_hidden_layers"])
    settings.skip("leading_dense_block_count")
    return sigmoid_routing(settings) | {
        "n_routed_experts": found.pop("num_experts"),
        "n_shared_experts": settings.count("expert_shared_count", 0, least=0),
        "first_k_dense_replace": sum(
            f"blk.{index}.ffn_gate_inp.weight" not in settings.file for index in layers
        ),
        **found,
    }


def _deepseek2(settings: Settings, config: Config) -> Config:
    rope_dim, key = settings.count("rope.dimension_count"), "rope.scaling.yarn_log_multiplier"
    own = dense(settings, config | {"head_dim": rope_dim}, "deepseek_v3")
    if settings.values.get(key):  # it is a tenth of the config's
        own["rope_parameters"] |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * settings.number(key))
    # Older files have a head's sizes where newer ones have the latent's.
    key_dim, value_dim = (
        settings.count(f"attention.{part}_length_mla", settings.count(f"attention.{part}_length"))
        for part in ("key", "value")
    )
    return (
        own
        | _routed(settings, config)
        | {
            "head_dim": rope_dim,
            "num_key_value_heads": config["num_attention_heads"],
            "q_lora_rank": settings.count("attention.q_lora_rank", 0, least=0) or None,
            "kv_lora_rank": settings.count("attention.kv_lora_rank"),
            "qk_rope_head_dim": rope_dim,
            "qk_nope_head_dim": key_dim - rope_dim,
            "v_head_dim": value_dim,
            "attention_bias": settings.has_tensor("attn_kv_a_mqa.bias"),
        }
    )


def _glm4(settings: Settings, config: Config, model_type: str = "glm4") -> Config:
    if "rope.dimension_sections" in settings and model_type == "glm4":  # its heads' rows are in another order
        raise settings.invalid("rope.dimension_sections", "absent: GLM's models for images are not supported")
    return dense(settings, config, model_type, may_be_partial=True) | {
        "attention_bias": has_attention_bias(settings)
    }


def _glm4_moe(settings: Settings, config: Config) -> Config:
    own = _glm4(settings, config, "glm4_moe") | {"use_qk_norm": settings.has_tensor("attn_q_norm.weight")}
    return own | _routed(settings, config)


ARCHITECTURES = {"deepseek2": _deepseek2, "glm4": _glm4, "glm4moe": _glm4_moe}
