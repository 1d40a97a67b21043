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

_BOTH_KINDS = ["sliding_attention", "full_attention"]
_GEMMA4 = {
    "family": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "layer_types": _BOTH_KINDS,
    "hidden_size_per_layer_input": 0,
}
_ROUTED = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 36,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 14,
    "v_head_dim": 10,
}
_GRANITE_HYBRID = {
    "family": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "shared_intermediate_size": 50,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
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
    "ministral3": {
        "family": "ministral3",
        "head_dim": 32,
        "rope_parameters": _SCALED
        | {
            "rope_type": "yarn",
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.5,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
        },
    },
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [*_BOTH_KINDS, "sliding_attention", *_BOTH_KINDS],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 20,
        "vocab_size_per_layer_input": 310,
    },
    "gemma4_moe": _GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": {
        "family": "gpt_oss",
        "head_dim": 16,
        "sliding_window": 20,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 72,
        "swiglu_limit": 1.5,
    },
    "glm4": {"family": "glm4", "head_dim": 24, "pad_token_id": 0},
    "glm4_moe": {
        "family": "glm4_moe",
        "head_dim": 24,
        "attention_bias": True,
        "use_qk_norm": True,
        **_ROUTED,
    },
    "glm4_moe_lite": {
        "family": "glm4_moe_lite",
        **_LATENT,
        **_ROUTED,
        "q_lora_rank": None,
        "rope_interleave": False,
    },
    "deepseek_v3": _LATENT
    | _ROUTED
    | {
        "family": "deepseek_v3",
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "n_shared_experts": 2,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **_SCALED},
    },
    "nemotron_h": _ROUTED
    | {
        "family": "nemotron_h",
        "hybrid_override_pattern": "ME*-M",
        "num_hidden_layers": 5,
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 20,
        "n_groups": 2,
        "ssm_state_size": 12,
        "moe_shared_expert_intermediate_size": 50,
    },
    "granitemoehybrid": _GRANITE_HYBRID
    | {"num_local_experts": 5, "num_experts_per_tok": 2, "mamba_proj_bias": True},
    "granitemoehybrid, dense": _GRANITE_HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    "lfm2": {
        "family": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "block_multiple_of": 10,
        "conv_bias": True,
    },
    "lfm2_moe": {
        "family": "lfm2_moe",
        "layer_types": ["full_attention", "conv"],
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    "minimax_m2": {
        "family": "minimax_m2",
        "head_dim": 24,
        "rotary_dim": 12,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "llama4": {
        "family": "llama4_text",
        "head_dim": 16,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 24,
        "floor_scale": 16,
        "attn_scale": 0.5,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "interleave_moe_layer_step": 2,
        "intermediate_size": 72,
        "intermediate_size_mlp": 100,
    },
    "muse_glimmer": {
        "family": "muse_glimmer",
        "head_dim": 16,
        "sliding_window": 20,
        "final_logit_softcapping": 2.0,
        "post_norm_eps": 0.01,
        "beside": {"vision_config": _TOWER},
    },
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
MIXTURES = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_5_moe",
    "qwen3_vl_moe",
    "gemma4_moe",
    "gpt_oss",
    "glm4_moe",
    "glm4_moe_lite",
    "deepseek_v3",
    "nemotron_h",
    "granitemoehybrid",
    "lfm2_moe",
    "minimax_m2",
    "llama4",
)


def write_model(folder, name, **changes):
    return write_checkpoint(folder, **copy.deepcopy(MODELS[name]) | changes)
