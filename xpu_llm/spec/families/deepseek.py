"""DeepSeek-V3, and GLM, which took up its routing and then its attention."""

import math
from dataclasses import replace
from typing import Any

from xpu_llm.base.config_file import Fields
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.latent_attention import LatentAttention
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.mlp import MLP
from xpu_llm.layers.moe import MoE
from xpu_llm.layers.rope import YarnScaling
from xpu_llm.spec.families.family import Family, MtpNames, networks
from xpu_llm.spec.families.reading import dense, layer_type, sigmoid_experts
from xpu_llm.spec.rope_config import rope_settings


def _network(config: Fields, index: int) -> MLP | MoE:
    usual = "dense" if index < config.count("first_k_dense_replace", least=0) else "sparse"
    if layer_type(config, index, ("dense", "sparse"), usual, "mlp_layer_types") == "dense":
        return dense(config)
    moe = sigmoid_experts(config, "moe_intermediate_size")
    return replace(moe, shared_width=moe.width * config.count("n_shared_experts", 1, least=0))


def _deepseek_v3(config: Fields, index: int, attention: Attention) -> Layer:
    rope = replace(attention.rope, is_interleaved=config.flag("rope_interleave", True))
    key_dim, settings, amplitude = config.count("qk_nope_head_dim"), rope_settings(config), 1.0
    if isinstance(rope.scaling, YarnScaling) and settings.values.get("mscale_all_dim"):
        amplitude += 0.1 * settings.number("mscale_all_dim") * math.log(max(rope.scaling.factor, 1))
    mixer = LatentAttention(
        heads=attention.query_heads,
        query_rank=config.count("q_lora_rank", 0, least=0),
        latent_dim=config.count("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=config.count("v_head_dim"),
        rope=rope,
        scale_dim=(key_dim + rope.width) / amplitude**4,
        bias=attention.qkv_bias,
    )
    return Layer(mixer, _network(config, index))


def _turning_head(config: Fields) -> dict[str, Any]:
    return {"head_dim": config.count("qk_rope_head_dim"), "num_key_value_heads": 1}


def _glm4(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(attention, output_bias=False, rope=replace(attention.rope, is_interleaved=True))
    return Layer(attention, dense(config), post_norms=True)


def _glm4_moe(config: Fields, index: int, attention: Attention) -> Layer:
    attention = replace(
        attention, output_bias=False, qk_norm="heads" if config.flag("use_qk_norm", False) else None
    )
    return Layer(attention, _network(config, index))


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_MTP_MODULES = {
    "mtp_embedding_norm": "enorm",
    "mtp_hidden_norm": "hnorm",
    "mtp_input": "eh_proj",
    "mtp_norm": "shared_head.norm",
}
_DEEPSEEK = Family(
    "DeepseekV3",
    _deepseek_v3,
    _LATENT
    | {
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
    networks(shared="mlp.shared_experts") | _MTP_MODULES,
    overflows_float16=True,
    translate=_turning_head,
    implemented={"scoring_func": ["sigmoid"], "topk_method": ["noaux_tc"], "moe_layer_freq": [1]},
    mtp=MtpNames(),
    mtp_keys={"mlp_layer_types": ["sparse"]},
)
_GLM = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1}
_GLM_LITE = {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "routed_scaling_factor": 1.8}

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "glm4": Family(
        "Glm4",
        _glm4,
        _GLM | {"head_dim": 128, "rms_norm_eps": 1.5625e-7, "attention_bias": True, "num_key_value_heads": 2},
        {
            **dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
            "mixer_post_norm": "post_self_attn_layernorm",
            "feed_forward_post_norm": "post_mlp_layernorm",
        },
        overflows_float16=True,
    ),
    "glm4_moe": replace(
        _DEEPSEEK, architecture="Glm4Moe", layer=_glm4_moe, defaults=_GLM, translate=lambda config: {}
    ),
    "glm4_moe_lite": replace(
        _DEEPSEEK,
        architecture="Glm4MoeLite",
        defaults=_LATENT | _GLM | _GLM_LITE | {"partial_rotary_factor": 1},
    ),
}
