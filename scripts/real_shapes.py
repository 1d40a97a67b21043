"""Published models' shapes, to serve with --load-format dummy and SmolLM2's tokenizer."""

import json
from pathlib import Path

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
SHAPES = {
    "Qwen2.5-7B": ((28, 3584, 18944, 28, 4), {"model_type": "qwen2", "vocab_size": 152064}),
    "Qwen3.5-0.8B": ((24, 1024, 3584, 8, 2), _QWEN3_5 | {"linear_num_value_heads": 16}),
    "Qwen3.5-4B": ((32, 2560, 9216, 16, 4), _QWEN3_5 | {"linear_num_value_heads": 32}),
    "Qwen3-30B-A3B": (
        (48, 2048, 6144, 32, 4),
        {
            "model_type": "qwen3_moe",
            "vocab_size": 151936,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
    ),
    "gemma-3-1b": ((26, 1152, 6912, 4, 1), {"model_type": "gemma3_text", "sliding_window": 512}),
}


def dummy_flags(folder: Path, name: str, tokenizer: str, **changes: int) -> list[str]:
    sizes, others = SHAPES[name]
    config = {"max_position_embeddings": 32768, "dtype": "bfloat16", **dict(zip(_SIZES, sizes, strict=True))}
    (folder / "config.json").write_text(json.dumps(config | others | changes))
    return [str(folder), "--load-format", "dummy", "--tokenizer", tokenizer]
