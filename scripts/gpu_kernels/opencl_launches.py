"""Finds a model's OpenCL launches, by lowering its step on tensors that have shapes and no memory."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from launches import COMMON, LIMITS, MODELS, STORED_FORMATS, precision_of
from side_calls import side_calls
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.opencl.lowering.calls import OPS_WITH_VARIANTS, lower
from xpu_llm.backends.opencl.lowering.fusion import Chain, chained, lower_chain
from xpu_llm.backends.opencl.lowering.launch import Launch
from xpu_llm.backends.opencl.lowering.repack import repack
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.tensor import DeviceTensor, Rectangle
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.backends.opencl.variants import PLAIN, Variant
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.trials import SIZES, Size
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.engine.sampler import Sampler
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.table import buffers
from xpu_llm.models.decoder import Decoder
from xpu_llm.quant.formats import FORMATS
from xpu_llm.spec.shards import ModelShard, shard_shapes


class NoMemory:
    def read(self, rectangle: Rectangle, host: Tensor) -> None:
        raise NotImplementedError

    def write(self, rectangle: Rectangle, host: Tensor) -> None:
        pass  # the rotary table

    def clear(self, offset: int, size: int) -> None:
        raise NotImplementedError


def step_calls(name: str, format: str, kv_dtype: str | None = None, layers: int | None = None) -> list[Call]:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        config = COMMON | MODELS[name] | ({"num_hidden_layers": layers} if layers else {})
        print(json.dumps(config), file=file, flush=True)
        model = read_model_spec(Path(file.name))
    precision = precision_of(model, format, kv_dtype)
    (shard,) = shard_shapes(model, precision, LIMITS.parallel)
    table = (b for b in buffers(model, precision, shard, LIMITS, OPENCL) if b.kind is not Kind.RESERVE)
    tensors: dict[str, Tensor] = {
        b.name: DeviceTensor(NoMemory(), torch.empty(b.shape, dtype=getattr(torch, b.dtype), device="meta"))
        for entry in table
        for b in entry.each()
    }
    calls: list[Call] = []
    decoder = Decoder(ModelShard(model, precision), LIMITS, recorder := Recorder(calls.append), tensors)
    decoder.run_layers()
    Sampler(decoder, recorder).run_ops()
    return calls


def offloading_launches(format: str) -> Iterator[Launch]:
    """Those that only a model with offloaded experts has."""

    def tensor(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        return DeviceTensor(NoMemory(), torch.empty(shape, dtype=dtype, device="meta"))

    shape = (FORMATS | STORED_FORMATS)[format], 1024, 2048
    yield repack(*(Matrix(tensor(traits.matrix_bytes(*shape)), *shape) for traits in (OPENCL.host, OPENCL)))
    calls: list[Call] = []
    results, hidden = (tensor(16, 2048, dtype=dtype) for dtype in (torch.float32, torch.float16))
    Recorder(calls.append).add(torch.ones(1, dtype=torch.int32), results, hidden)
    yield from launches(calls, PLAIN, SIZES[0])


def side_launches(variant: Variant) -> Iterator[Launch]:
    def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return DeviceTensor(NoMemory(), torch.empty(shape, dtype=dtype, device="meta"))

    for size in (SIZES[0], SIZES[-1]):
        yield from launches(side_calls(empty, LIMITS, OPENCL), variant, size)


def launches(calls: list[Call], variant: Variant, size: Size, fuses: bool = True) -> Iterator[Launch]:
    def step_of(call: Call) -> Step:
        return Step(variant if call.op in OPS_WITH_VARIANTS else PLAIN, size, min(size.tried, call.capacity))

    for call in chained(calls) if fuses else calls:
        if size.least <= call.capacity:
            yield from lower_chain(call, step_of) if isinstance(call, Chain) else lower(call, step_of(call))
