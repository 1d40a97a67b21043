"""Gemma, and Muse Glimmer."""

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.settings import FREQUENCIES, Config, Settings, dense, experts, layer_types

_PATTERN = "attention.sliding_window_pattern"
_STILL = 1e20  # a frequency that is divided by more does not turn


def _gemma(settings: Settings, config: Config) -> Config:
    return dense(settings, config, "gemma")


def _later_gemma(settings: Settings, config: Config, window: int, period: int, layers_of_27b: int) -> Config:
    layers, key = config["num_hidden_layers"], _PATTERN
    if not isinstance(settings.values.get(key), list):
        period = settings.count(key, period)
    window = settings.count("attention.sliding_window", window, least=0)
    # The file lacks the queries' scale. The 27B models have one of their own, and are known by their depth.
    is_27b = layers == layers_of_27b
    scale_dim = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {
        "query_pre_attn_scalar": scale_dim,
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": layer_types(settings, layers, "sliding_attention", key, period if window else 1),
    }


def _gemma2(settings: Settings, config: Config) -> Config:
    return {
        **dense(settings, config, "gemma2"),
        **_later_gemma(settings, config, window=4096, period=2, layers_of_27b=46),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30),
    }


def _gemma3(settings: Settings, config: Config) -> Config:
    own = dense(settings, config, "gemma3_text")
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10_000)}
    return {
        **own,
        **_later_gemma(settings, config, window=0, period=6, layers_of_27b=62),
        "rope_parameters": {"full_attention": own["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


def _gemma4(settings: Settings, config: Config) -> Config:
    layers, head_dim = config["num_hidden_layers"], settings.count("attention.key_length_swa")
    kinds = layer_types(settings, layers, "sliding_attention", _PATTERN, 6)
    by_kind = dict(zip(kinds, settings.per_layer("attention.head_count_kv", layers), strict=True))
    widths = settings.per_layer("feed_forward_length", layers)
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if settings.count(key, head_dim) != head_dim:
            raise settings.invalid(key, f"the keys' length ({head_dim})")
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10_000)}
    first_full = kinds.index("full_attention") if "full_attention" in kinds else layers - 1
    own = {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "head_dim": head_dim,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": by_kind[kinds[0]],
        "num_global_key_value_heads": by_kind[kinds[-1]],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in settings.file,
        "num_kv_shared_layers": settings.count("attention.shared_kv_layers", 0, least=0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "sliding_window": settings.count("attention.sliding_window"),
        "rope_parameters": {
            "full_attention": _proportional(settings, config["head_dim"]),
            "sliding_attention": local,
        },
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
        "hidden_size_per_layer_input": settings.count("embedding_length_per_layer_input", 0, least=0),
    }
    if own["hidden_size_per_layer_input"]:
        own["vocab_size_per_layer_input"] = settings.file.tensor("per_layer_token_embd.weight").shape[0]
    if not settings.has_tensor("ffn_gate_inp.weight"):
        settings.skip("expert_feed_forward_length")
        return own
    found = experts(settings)
    return own | {"enable_moe_block": True, "top_k_experts": found.pop("num_experts_per_tok")} | found


def _proportional(settings: Settings, head_dim: int) -> Config:
    """A file says which dimensions do not turn by dividing their frequencies by a huge number."""
    factors = settings.file.floats(FREQUENCIES, head_dim // 2)
    turning = factors.count(1)
    if settings.count("rope.dimension_count", head_dim) != head_dim or not all(
        f > _STILL for f in factors[turning:]
    ):
        raise InputError(
            f"{settings.origin}: {FREQUENCIES} must have ones, and then huge numbers, for a whole head."
        )
    share, theta = 2 * turning / head_dim, settings.number("rope.freq_base", 1e6)
    return {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": theta}


def _muse_glimmer(settings: Settings, config: Config) -> Config:
    """Its norms of queries and keys have no weights. The converter makes some, for the queries' scale."""
    own, layers = dense(settings, config, "muse_glimmer_text"), config["num_hidden_layers"]
    kinds = layer_types(settings, layers, "sliding_attention", _PATTERN, 4)
    if len(factors := set(settings.file.floats("blk.0.attn_q_norm.weight", config["head_dim"]))) > 1:
        raise InputError(f"{settings.origin}: blk.0.attn_q_norm.weight must repeat one number.")
    return own | {
        "layer_types": kinds,
        "layer_rope_theta": [
            own["rope_parameters"]["rope_theta"] * (kind != "full_attention") for kind in kinds
        ],
        "sliding_window": settings.count("attention.sliding_window"),
        "qk_scale_factor": factors.pop(),
        "output_multiplier": settings.number("logit_scale"),
        "final_logit_softcapping": settings.optional_number("final_logit_softcapping"),
    }


ARCHITECTURES = {
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "muse-glimmer": _muse_glimmer,
}
