"""A small model of each family and variant, as arguments of `write_checkpoint`."""

import copy

import torch

from tests.support.checkpoints import write_checkpoint

_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
_PHI = {"family": "phi3", "pad_token_id": 0, "eos_token_id": 1}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 50}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 70,
}
_GEMMA3 = {
    "head_dim": 32,
    "sliding_window": 20,
    "query_pre_attn_scalar": 50,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [2, 2, 2]}}

MODELS = {
    "llama": {},
    "llama, tied, sharded": {"tie_word_embeddings": True, "shard_size": "60KB", "dtype": torch.bfloat16},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 40, "num_key_value_heads": 6},
    "llama3 rope": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
    },
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "qwen2": {"family": "qwen2", "dtype": torch.float16, "num_key_value_heads": 1},
    "qwen2 with yarn": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", **_SCALED}},
    "qwen2 with a window": {"family": "qwen2", **_QWEN_WINDOW},
    "qwen3": {"family": "qwen3", "head_dim": 32, "attention_bias": True, **_QWEN_WINDOW},
    "mistral": {"family": "mistral", "sliding_window": 33, "head_dim": 96},
    "ministral": {
        "family": "ministral",
        "head_dim": 12,
        "sliding_window": 7,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "phi3": _PHI | {"sliding_window": 47},
    # The prompt of 17 tokens outgrows the short context while it is decoded.
    "phi4 with longrope": _PHI
    | {
        "hidden_size": 96,
        "original_max_position_embeddings": 22,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.625,
            "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0],
            "long_factor": [1.5, 3.0, 7.0, 12.0, 30.0],
        },
    },
    "smollm3": _PHI | {"family": "smollm3", "bos_token_id": 2, "no_rope_layer_interval": 2, **_QWEN_WINDOW},
    "granite": {
        "family": "granite",
        "attention_bias": True,
        "rms_norm_eps": 0.1,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 3.0,
    },
    "gemma": {"family": "gemma", "head_dim": 32},
    "gemma2": {
        "family": "gemma2",
        "head_dim": 256,
        "sliding_window": 16,
        "query_pre_attn_scalar": 144,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3": {"family": "gemma3_text", **_GEMMA3},
    "mixtral": {"family": "mixtral", "num_local_experts": 4, "sliding_window": 40},
    "qwen2_moe": {"family": "qwen2_moe", **_SHARED, **_QWEN_WINDOW},
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0], **_EXPERTS},
    "qwen3_next": {"family": "qwen3_next", **_HYBRID, **_SHARED},
    "qwen3_5": {"family": "qwen3_5_text", "tie_word_embeddings": True, **_HYBRID},
    "qwen3_5_moe": {"family": "qwen3_5_moe_text", "linear_conv_kernel_dim": 3, **_HYBRID, **_SHARED},
    "gemma3 with vision": {"family": "gemma3", "beside": {"vision_config": _TOWER}, **_GEMMA3},
    "mistral with vision": {
        "family": "mistral3",
        "beside": {"vision_config": _TOWER},
        "sliding_window": None,
    },
    "qwen2_vl": {
        "family": "qwen2_vl",
        "beside": {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 1}},
        **_MROPE,
    },
    "qwen2_5_vl": {"family": "qwen2_5_vl", "beside": _QWEN_TOWER, **_MROPE},
    "qwen3_vl": {"family": "qwen3_vl", "beside": _QWEN_TOWER, "head_dim": 12, **_MROPE},
    "qwen3_vl_moe": {"family": "qwen3_vl_moe", "beside": _QWEN_TOWER, **_EXPERTS, **_MROPE},
    "qwen3_5 with vision": {
        "family": "qwen3_5",
        "beside": _QWEN_TOWER | {"tie_word_embeddings": True},
        **_HYBRID,
    },
    "qwen3_5_moe with vision": {"family": "qwen3_5_moe", "beside": _QWEN_TOWER, **_HYBRID, **_SHARED},
}
MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_vl_moe")


def write_model(folder, name, **changes):
    return write_checkpoint(folder, **copy.deepcopy(MODELS[name]) | changes)
