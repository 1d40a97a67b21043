"""Published models' shapes, to serve with --load-format dummy and SmolLM2's tokenizer."""

import json
from pathlib import Path

from xpu_llm.checkpoint import popular_models

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_VOCABULARY = 49152
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
_BY_SIZES = {
    "Qwen2.5-7B": ((28, 3584, 18944, 28, 4), {"model_type": "qwen2", "vocab_size": 152064}),
    "Qwen3.5-0.8B": ((24, 1024, 3584, 8, 2), _QWEN3_5 | {"linear_num_value_heads": 16}),
    "Qwen3.5-4B": ((32, 2560, 9216, 16, 4), _QWEN3_5 | {"linear_num_value_heads": 32}),
    "Devstral-Small-2-24B": (
        (40, 5120, 32768, 32, 8),
        {"model_type": "ministral3", "vocab_size": 131072, "head_dim": 128},
    ),
    "GLM-4.7-Flash": (
        (47, 2048, 10240, 20, 20),
        {"model_type": "glm4_moe_lite", "vocab_size": 154880, "n_routed_experts": 64}
        | {"num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    ),
    "GLM-4-9B-0414": ((40, 4096, 13696, 32, 2), {"model_type": "glm4", "vocab_size": 151552}),
    "LFM2-8B-A1B": (
        (24, 2048, 7168, 32, 8),
        {"model_type": "lfm2_moe", "vocab_size": 65536, "full_attn_idxs": [2, 6, 10, 14, 18, 21]}
        | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
    ),
    "gemma-3-1b": ((26, 1152, 6912, 4, 1), {"model_type": "gemma3_text", "sliding_window": 512}),
}

_POPULAR = json.loads(Path(popular_models.__file__).with_suffix(".json").read_text())
SHAPES = {name.partition("/")[2]: config for name, config in _POPULAR.items()} | {
    name: {
        "max_position_embeddings": 32768,
        "dtype": "bfloat16",
        **dict(zip(_SIZES, sizes, strict=True)),
        **others,
    }
    for name, (sizes, others) in _BY_SIZES.items()
}


def dummy_flags(folder: Path, name: str, tokenizer: str, **changes: int) -> list[str]:
    config = SHAPES[name] | changes
    if pattern := config.get("hybrid_override_pattern"):
        config["hybrid_override_pattern"] = pattern[: config["num_hidden_layers"]]
    (folder / "config.json").write_text(json.dumps(config))
    return [str(folder), "--load-format", "dummy", "--tokenizer", tokenizer]
