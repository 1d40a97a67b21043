"""An encoder's step with adapters, recorded on a backend that checks itself. It has no sampler.

As a program, it runs that on the GPU that torch has, and prints the pooled rows.
"""

import json
import sys
from ctypes import c_int64

import torch

from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.interface import create_backend
from xpu_llm.backends.ops import Batch, Matrix
from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import GIB
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.rope import Rope
from xpu_llm.memory.buffer import Buffer, Flow, Kind
from xpu_llm.platforms.present_gpus import usable_gpus
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import FORMATS
from xpu_llm.spec.devices import GpuUse

TOKENS, WIDTH, RANK, BLOCK_SIZE = 8, 48, 3, 16
SPEC = Attention(2, 2, WIDTH // 2, Rope(WIDTH // 2, 10_000), window=1, has_spans=True)
LIMITS = Limits(1, 32, TOKENS, 2, BLOCK_SIZE, 4)
FORMAT = FORMATS["float32"]
# Two passages, of five tokens and of two.
INPUTS = {
    "batch.token_count": [7],
    "batch.positions": [0, 1, 2, 3, 4, 0, 1, 0],
    "batch.slots": [32, 33, 34, 35, 36, 16, 17, 0],
    "batch.sequence_count": [2],
    "batch.query_starts": [0, 5, 7],
    "batch.block_tables": [[2, 0], [1, 0]],
    "batch.spans": [[0, 4]] * 5 + [[0, 1]] * 3,
    "batch.rows": [4, 0, 1, 2, 3, 4, 0, 0],
    "batch.adapters": [1, 1, 1, 1, 1, -1, -1, 0],
    "pooling.count": [2],
    "pooling.starts": [0, 5],
    "pooling.ends": [5, 7],
}
WEIGHTS = {
    "table": (5, WIDTH),
    "norm": (WIDTH,),
    "bias": (WIDTH,),
    "down": (2, RANK, WIDTH),
    "up": (2, RANK, WIDTH),
}


def _buffers(traits, dtype):
    def entry(name, shape, own, flow=None):
        return Buffer(name, Kind.ACTIVATIONS, tuple(shape), own, flow=flow)

    scratch = max(
        traits.attention_scratch_bytes(SPEC, LIMITS),
        traits.linear_scratch_bytes(FORMAT, TOKENS, WIDTH),
        traits.low_rank_scratch_bytes(TOKENS, RANK),
    )
    return [
        *(entry(name, torch.tensor(values).shape, "int32", Flow.IN) for name, values in INPUTS.items()),
        *(entry(name, shape, "float32") for name, shape in WEIGHTS.items()),
        entry("pooling.means", (2, WIDTH), "float32", Flow.OUT),
        entry("ranks", (2,), "int32"),
        entry("bounds", (2,), "float32"),
        entry("matrix", (traits.matrix_bytes(FORMAT, SPEC.qkv_width, WIDTH),), "uint8"),
        entry("rope", (TOKENS, SPEC.rope.table_width), "float32"),
        entry("hidden", (TOKENS, WIDTH), dtype),
        entry("qkv", (TOKENS, SPEC.qkv_width), dtype),
        entry("cache", (2, SPEC.kv_heads, LIMITS.kv_blocks * BLOCK_SIZE, SPEC.head_dim), dtype),
        entry("scratch", (max(scratch, 1),), "uint8"),
    ]


def pooled_rows(backend, dtype):
    """Only the weights are written before the recording, and they must outlast its trials."""
    own, random = backend.allocate(_buffers(backend.traits, dtype)), torch.Generator().manual_seed(0)
    for name, shape in WEIGHTS.items():
        own[name].copy_(torch.randn(shape, generator=random) / (4 if len(shape) == 3 else 1))
    own["ranks"].copy_(torch.tensor([RANK, 2]))
    own["bounds"].copy_(torch.tensor([-1, 1.5]))
    weight = Matrix(own["matrix"], FORMAT, SPEC.qkv_width, WIDTH)
    backend.pack(weight, 0, codec(FORMAT).quantize(torch.randn(weight.rows, WIDTH, generator=random) / 8))
    batch, hidden, qkv, scratch = Batch.bind(own, "batch"), own["hidden"], own["qkv"], own["scratch"]
    count, pooling = batch.token_count, [own[f"pooling.{name}"] for name in ("count", "starts", "ends")]

    def ops():
        backend.gather_rows(count, own["batch.rows"], own["table"], hidden)
        backend.layer_norm(count, hidden, own["norm"], own["bias"], 1e-6, hidden)
        backend.linear(count, hidden, weight, None, scratch, qkv)
        adapted = own["ranks"], own["down"], own["up"], scratch, qkv[:, -WIDTH:]
        backend.add_low_rank(count, own["batch.adapters"], hidden, *adapted)
        backend.clamp(count, qkv[:, WIDTH:], own["bounds"], qkv[:, WIDTH:])
        backend.rope_store(batch, SPEC, own["rope"], qkv, own["cache"])
        backend.attention(batch, SPEC, BLOCK_SIZE, qkv, own["cache"], scratch, hidden)
        backend.gather_rows(count, own["batch.rows"], own["table"], hidden, accumulate=True)
        backend.activate(count, hidden, "gelu", hidden)
        backend.pool_rows(*pooling, hidden, own["pooling.means"])

    run = backend.record(ops)
    angles = 6 * torch.rand(TOKENS, SPEC.head_dim // 2, generator=random)
    own["rope"].copy_(torch.cat([angles.cos(), angles.sin()], dim=1))
    for name, values in INPUTS.items():
        own[name].copy_(torch.tensor(values))
    run()
    return own["pooling.means"].clone()


if __name__ == "__main__":
    (gpu,) = usable_gpus(sys.argv[1], "torch")
    backend = create_backend(GPU, 1, c_int64(), GpuUse(gpu, GIB, GIB))
    rows = pooled_rows(backend, "float16").tolist()
    faults = [finding.fault for finding in backend.self_check.findings if finding.fault]
    print(json.dumps({"rows": rows, "faults": faults}))
