"""Checkpoints that auto-round, compressed-tensors and bitsandbytes quantize and write."""

import os
import shutil
import subprocess
import sys

import torch
import transformers

from tests.support import REPOSITORY
from tests.support.checkpoints import write_checkpoint

DEQUANTIZED = "dequantized.pt"
# The tools want widths that their groups and words divide.
EVEN_SHAPE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}


def _compressed(targets=("Linear",), **weights):
    return {"targets": list(targets), "weights": weights}


_W4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8 = {"num_bits": 8, "type": "float"}
_FP4 = {"num_bits": 4, "type": "float"}
_MIXED = {
    "model.layers.0.self_attn.k_proj": {"bits": 8, "group_size": 32},
    "model.layers.1.mlp.up_proj": {"bits": 16},
}
_BNB = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}

# The function of quantizing_tools.py, and its settings.
WRITERS = {
    "gptq": ("auto_round", {"format": "auto_gptq"}),
    "gptq asymmetric": ("auto_round", {"format": "auto_gptq", "sym": False, "group_size": 32}),
    "gptq 8 bits": ("auto_round", {"format": "auto_gptq", "bits": 8}),
    "gptq 8 bits asymmetric": ("auto_round", {"format": "auto_gptq", "bits": 8, "sym": False}),
    "gptq 3 bits": ("auto_round", {"format": "auto_gptq", "bits": 3}),
    "gptq by row": ("auto_round", {"format": "auto_gptq", "group_size": -1}),
    "gptq mixed": ("auto_round", {"format": "auto_gptq", "layer_config": _MIXED}),
    "awq": ("auto_round", {"format": "auto_awq", "sym": False}),
    "awq symmetric": ("auto_round", {"format": "auto_awq"}),
    "auto-round": ("auto_round", {"format": "auto_round"}),
    "auto-round asymmetric": ("auto_round", {"format": "auto_round", "sym": False}),
    "auto-round 2 bits": ("auto_round", {"format": "auto_round", "bits": 2, "sym": False, "group_size": 32}),
    "auto-round mixed": ("auto_round", {"format": "auto_round", "layer_config": _MIXED}),
    "w4a16": ("compressed_tensors", {"groups": [_compressed(**_W4)]}),
    "w4a16 asymmetric": ("compressed_tensors", {"groups": [_compressed(**_W4, symmetric=False)]}),
    "w8a16": ("compressed_tensors", {"groups": [_compressed(num_bits=8, strategy="channel")]}),
    "fp8 by tensor": ("compressed_tensors", {"groups": [_compressed(**_FP8, strategy="tensor")]}),
    "fp8 by channel": ("compressed_tensors", {"groups": [_compressed(**_FP8, strategy="channel")]}),
    "fp8 by block": (
        "compressed_tensors",
        {"groups": [_compressed(**_FP8, strategy="block", block_structure=[128, 128])]},
    ),
    "compressed mixed": (
        "compressed_tensors",
        {
            "groups": [_compressed(**_W4), _compressed(["re:.*(v|down)_proj$"], **_FP8, strategy="channel")],
            "ignore": ["lm_head", "re:.*layers.1.mlp.gate_proj"],
        },
    ),
    "nvfp4": (
        "compressed_tensors",
        {
            "groups": [
                _compressed(**_FP4, strategy="tensor_group", group_size=16, scale_dtype="float8_e4m3fn")
            ]
        },
    ),
    "mxfp4": (
        "compressed_tensors",
        {"groups": [_compressed(**_FP4, strategy="group", group_size=32, scale_dtype="uint8")]},
    ),
    "nf4": ("bitsandbytes", _BNB),
    "nf4 nested": ("bitsandbytes", _BNB | {"bnb_4bit_use_double_quant": True}),
    "fp4 nested": ("bitsandbytes", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
    "bitsandbytes 8 bits": ("bitsandbytes", {"load_in_8bit": True}),
}


def write_source(folder, tokenizer_folder, family="qwen2", **config):
    """A small float model that the tools take. auto-round wants a tokenizer, and rounds to bfloat16."""
    model = write_checkpoint(folder, family, torch.bfloat16, **EVEN_SHAPE | config)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return model


def write_many(source, targets):
    """A folder for each name in WRITERS. Starting the tools takes longer than quantizing a small model."""
    words = [str(word) for pair in targets.items() for word in pair]
    command = [sys.executable, "-m", "tests.support.quantizing_tools", str(source), *words]
    env = os.environ | {"AR_ALLOW_W8_ASYM": "1"}  # auto-round otherwise holds back what vLLM cannot serve
    result = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return targets


def write_quantized(name, source, target):
    return write_many(source, {name: target})[name]


def dequantized(folder):
    """The weights of the quantized modules, by name, as their tool reads them."""
    return torch.load(folder / DEQUANTIZED)


def dequantized_model(source, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for module, weight in weights.items():
        model.get_submodule(module).weight.data = weight
    return model
