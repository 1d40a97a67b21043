"""What must hold of a quantized checkpoint, given the weights that its tool reads from it."""

import random

import torch

from tests.support.engines import ids, make_engine, run_requests
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.checkpoint.opening import open_checkpoint
from xpu_llm.checkpoint.quantized.layouts.fp4 import Fp4Tensor
from xpu_llm.checkpoint.quantized.reader import QuantizedTensor
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.models.loader import shard_parts
from xpu_llm.models.slabs import unpack_rows
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.spec.shards import ModelShard


def assert_holds(folder, expected):
    """Each weight, as it lies in the engine's memory, up to the rounding of a float16 scale and minimum."""
    model = read_model_spec(config := folder / "config.json")
    assert not model.unsupported
    runner = make_engine(folder, None, max_model_len=64, max_num_batched_tokens=16, kv_blocks=4)._runner
    checkpoint, seen = open_checkpoint(model, config, sorted(folder.glob("*.safetensors"))), set()
    for part in shard_parts(
        ModelShard(model, RequestedPrecision().resolve(model.dtype, model.stored)), checkpoint
    ):
        if not isinstance(part.stored, QuantizedTensor | Fp4Tensor):
            continue
        weight, module = part.weight, part.source.name.removesuffix(".weight")
        seen.add(module)
        if part.name == "key_up":  # held as columns
            continue
        for rows, first in part.runs(part.source):
            encoded = unpack_rows(
                runner.backend, runner.decoder.slabs[weight.buffer_name], slice(first, first + len(rows))
            )
            ours, theirs = codec(weight.format).dequantize(encoded, weight.columns), expected[module][rows]
            if weight.is_permuted:
                theirs = theirs[:, runner.decoder.tensors[weight.order_name]]
            largest = theirs.abs().amax(1, keepdim=True)
            if weight.format.name == "sym_int8" and part.stored.scheme.bits < 8:
                bound = largest / 127 * 0.6  # half a step of 8 bits
            elif weight.format.name in ("bfloat16", "nvfp4"):  # compressed-tensors decodes NVFP4 to bfloat16
                bound = theirs.abs() * 2**-7
            else:
                bound = 3 * 2**-11 * largest if weight.format.has_minimum else 2**-11 * 1.01 * theirs.abs()
            assert ((ours - theirs).abs() <= bound + 2**-18 * largest + 4e-6).all(), module
    assert seen == set(expected)


def typical_error(folder, model, backend="cpu", format=None):
    """Of the log-probabilities of a prompt and its reply, against a float model of transformers'."""
    prompt = random.Random(0).choices(range(300), k=20 if backend == "triton" else 60)
    request = EngineRequest(prompt, 3, top_logprobs=0, scores_prompt=True)
    (result,) = run_requests(make_engine(folder, format, backend, dtype="float32"), [request])
    tokens = torch.tensor(prompt + ids(result.generated))
    with torch.no_grad():
        theirs = model(tokens[None, :-1]).logits[0].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    ours = torch.tensor([token.logprob for token in result.scored + result.generated])
    return float((ours - theirs).abs().median())  # now and then a token goes to another expert
