"""Llama, and the architectures that are nearly the same."""

from xpu_llm.checkpoint.gguf.settings import (
    Config,
    Settings,
    dense,
    has_attention_bias,
    local_experts,
    rope_parameters,
    sigmoid_routing,
)

_MAVERICKS_EXPERTS = 128


def _llama(settings: Settings, config: Config) -> Config:
    if count := settings.count("expert_count", 0, least=0):
        return dense(settings, config, "mixtral") | {
            "num_local_experts": count,
            "num_experts_per_tok": settings.count("expert_used_count"),
        }
    return dense(settings, config, "llama") | {
        "attention_bias": has_attention_bias(settings),
        "mlp_bias": "blk.0.ffn_down.bias" in settings.file,
    }


def _phi3(settings: Settings, config: Config) -> Config:
    context = config["max_position_embeddings"]
    return dense(settings, config, "phi3", may_be_partial=True) | {
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length", context),
    }


def _mistral3(settings: Settings, config: Config) -> Config:
    own = dense(settings, config, "ministral3")
    for key, name in (
        ("rope.scaling.yarn_log_multiplier", "mscale_all_dim"),
        ("attention.temperature_scale", "llama_4_scaling_beta"),
    ):
        own["rope_parameters"][name] = settings.number(key) if settings.values.get(key) else 0
        settings.skip(key)
    original = settings.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    own["rope_parameters"] |= {"mscale": 1, "original_max_position_embeddings": original}
    return own


def _rope_layers(settings: Settings, config: Config) -> list[int]:
    layers = config["num_hidden_layers"]
    return list(
        map(
            int, settings.flags("attention.rope_pattern", layers) or [(i + 1) % 4 != 0 for i in range(layers)]
        )
    )


def _smollm3(settings: Settings, config: Config) -> Config:
    return dense(settings, config, "smollm3") | {"no_rope_layers": _rope_layers(settings, config)}


def _llama4(settings: Settings, config: Config) -> Config:
    """The files lack the length of a chunk and the scaling of queries, which all its models share."""
    own, is_chunked = (
        dense(settings, config, "llama4_text"),
        settings.count("attention.sliding_window", 1, least=0),
    )
    own |= {"intermediate_size_mlp": own["intermediate_size"], **local_experts(settings)}
    return own | {
        "no_rope_layers": _rope_layers(settings, config) if is_chunked else [1] * config["num_hidden_layers"],
        "attention_chunk_size": settings.count("attention.chunk_size", 8192) if is_chunked else None,
        "interleave_moe_layer_step": settings.count("interleave_moe_layer_step"),
        "use_qk_norm": settings.flag("use_qk_norm", own["num_local_experts"] != _MAVERICKS_EXPERTS),
    }


def _gpt_oss(settings: Settings, config: Config) -> Config:
    return local_experts(settings) | {
        "model_type": "gpt_oss",
        "rope_parameters": rope_parameters(settings, config),
        "sliding_window": settings.count("attention.sliding_window"),
    }


def _minimax_m2(settings: Settings, config: Config) -> Config:
    rope = rope_parameters(settings, config, may_be_partial=True)
    own = {"model_type": "minimax_m2", "rope_parameters": rope}
    return own | local_experts(settings) | sigmoid_routing(settings, renormalizes=True)


ARCHITECTURES = {
    "llama": _llama,
    "llama4": _llama4,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
    "minimax-m2": _minimax_m2,
}
