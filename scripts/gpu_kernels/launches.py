"""Finds which kernels a model needs, by running its steps on tensors that have shapes and no memory."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from real_shapes import SHAPES
from side_calls import side_calls
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton.launcher import Launch
from xpu_llm.backends.triton.ops import TritonOps
from xpu_llm.backends.triton.packing import levels_constant, super_block_constant
from xpu_llm.backends.triton.tiles import Tiles
from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.engine.sampler import Sampler
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.table import buffers
from xpu_llm.models.decoder import Decoder
from xpu_llm.quant.format_names import NARROW_CACHE_NAMES
from xpu_llm.quant.formats import FORMATS, Precision, RequestedPrecision, WeightFormat
from xpu_llm.quant.stored_formats import SUPER_BLOCK_FORMATS, nvfp4
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.shards import ModelShard, shard_shapes

NARROW_CACHES = sorted({*NARROW_CACHE_NAMES.values()} - {"int16"})  # only the CPU has that one
COMMON = {"num_hidden_layers": 1, "max_position_embeddings": 32768, "torch_dtype": "bfloat16"}
# The published shapes, with a layer of each kind.
MODELS = {
    "Qwen2.5-7B": {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
    "Qwen3.6-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 248320,
    },
    "gemma-2-2b": {
        "model_type": "gemma2",
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "vocab_size": 256000,
    },
    "gemma-4-26B-A4B": SHAPES["gemma-4-26B-A4B"] | {"num_hidden_layers": 2},
    "gpt-oss-20b": SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 2},
    "GLM-4.7-Flash": SHAPES["GLM-4.7-Flash"] | {"num_hidden_layers": 2},
    "Nemotron-3-Nano": SHAPES["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"] | {"hybrid_override_pattern": "ME"},
}
STORED_FORMATS = SUPER_BLOCK_FORMATS | {"nvfp4": nvfp4()}
LIMITS = Limits(1, 8192, max_num_batched_tokens=2048, max_num_seqs=256, block_size=16, kv_blocks=4096)
TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
}


class Listener(TritonOps):
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.view = tiles, HostView()
        self.heard: list[Launch] = []

    def launch(self, launch: Launch) -> None:
        if max(launch.grid[1:], default=0) > self.tiles.most_programs_across:
            raise SystemExit(f"The GPU cannot launch {launch.kernel.__name__} on the grid {launch.grid}.")
        self.heard.append(launch)


def precision_of(model: ModelSpec, format: str, kv_dtype: str | None) -> Precision:
    stored = STORED_FORMATS.get(format)
    precision = RequestedPrecision("sym_int4" if stored else format, kv_dtype=kv_dtype).resolve(
        model.dtype, model.stored
    )
    return replace(precision, layers=stored, vocabulary=stored) if stored else precision


def needed_kernels(tiles: Tiles, name: str, format: str, kv_dtype: str | None = None) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(COMMON | MODELS[name]), file=file, flush=True)
        model = read_model_spec(Path(file.name))
    precision = precision_of(model, format, kv_dtype)
    (shard,) = shard_shapes(model, precision, LIMITS.parallel)
    table = [b for b in buffers(model, precision, shard, LIMITS, GPU) if b.kind is not Kind.RESERVE]
    tensors = {
        b.name: torch.empty(b.shape, dtype=getattr(torch, b.dtype), device="meta")
        for entry in table
        for b in entry.each()
    }
    calls: list[Call] = []
    decoder = Decoder(ModelShard(model, precision), LIMITS, recorder := Recorder(calls.append), tensors)
    decoder.run_layers()
    Sampler(decoder, recorder).run_ops()
    hidden = decoder.context.hidden  # as for offloaded experts
    recorder.add(decoder.context.count, hidden.float(), hidden)
    return _kernels_of(calls, tiles)


def side_kernels(tiles: Tiles) -> list[dict[str, Any]]:
    calls = side_calls(lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"), LIMITS, GPU)
    return _kernels_of(calls, tiles)


def _kernels_of(calls: list[Call], tiles: Tiles) -> list[dict[str, Any]]:
    backend = Listener(tiles)
    for backend.view.padded_rows in (1, tiles.batch.tokens, LIMITS.max_num_batched_tokens):
        for call in calls:
            call.run(backend)
        if backend.view.padded_rows <= tiles.batch.tokens:  # as in a graph
            backend.run_together(calls)
    return [_describe(launch) for launch in backend.heard]


def _takes(launch: Launch, format: WeightFormat) -> bool:
    """Whether it reads weights in that low-bit format."""
    constants = launch.constants
    has_minimum = (
        dict(zip(launch.kernel.arg_names, launch.operands, strict=False)).get("minimums") is not None
    )
    if "IS_ROTATED" in constants:
        own = constants["BITS"], constants["IS_ROTATED"], has_minimum
        is_taken = format.is_integer or format.is_rotated
        return is_taken and own == (format.bits, format.is_rotated, format.has_minimum)
    wanted = {
        "BITS": format.bits,
        "EXPONENT_BITS": format.exponent_bits,
        "LEVELS": levels_constant(format),
        "SUPER_BLOCK": super_block_constant(format),
    }
    if not constants.get("BITS") or any(constants[name] != value for name, value in wanted.items()):
        return False
    return format.super_block is not None or format.has_minimum == has_minimum


def _describe(launch: Launch) -> dict[str, Any]:
    operands = dict(zip(launch.kernel.arg_names, launch.operands, strict=False))
    tensors = {name: value for name, value in operands.items() if isinstance(value, Tensor)}
    constants = {name: None for name, value in operands.items() if value is None} | launch.constants
    types = {name: f"*{TYPES[tensor.dtype]}" for name, tensor in tensors.items()} | dict.fromkeys(
        constants, "constexpr"
    )
    return {
        "module": launch.kernel.__module__,
        "name": launch.kernel.__name__,
        "formats": [name for name, format in (FORMATS | STORED_FORMATS).items() if _takes(launch, format)],
        "signature": {name: types.get(name, "i32") for name in launch.kernel.arg_names},
        "constants": constants,
        # As Triton's launcher notes it: wide loads depend on it.
        "aligned": [name for name, t in tensors.items() if t.storage_offset() * t.itemsize % 16 == 0],
        "threads": launch.threads,
    }
