"""Whole models on the GPU in this machine, against transformers or the reference on the CPU."""

import json
import random

import pytest
import torch

from tests.quantized.test_built_variants import built
from tests.support.candidates import PRESENT_GPU
from tests.support.families import write_model
from tests.support.servers import serving

pytestmark = pytest.mark.skipif(PRESENT_GPU is None, reason="needs a GPU")
PROMPT = random.Random(0).choices(range(3, 300), k=90)
REPLY = [7] * 16


def scores(folder, tokenizer, *more_flags):
    """The log-probabilities of a prompt in two chunks, and of its reply."""
    flags = "--max-model-len 128 --max-num-seqs 2 --max-num-batched-tokens 64"
    with serving(folder, "--tokenizer", tokenizer, *flags.split(), *more_flags) as server:
        body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        body |= {"temperature": 0, "logit_bias": {7: 100}}
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        assert "Warning" not in server.log
    assert choice["token_ids"] == REPLY
    return torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def largest_error(folder, theirs, tokenizer, *more_flags):
    ours = scores(folder, tokenizer, "--device", PRESENT_GPU, "--dtype", "float32", *more_flags)
    tokens = torch.tensor([PROMPT + REPLY])
    with torch.no_grad():
        expected = theirs(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    return float((ours - expected).abs().max())


@pytest.mark.parametrize(
    "family", ["gemma2", "phi3", "qwen2_moe", "qwen3_5_moe", "gpt_oss", "deepseek_v3", "nemotron_h"]
)
def test_a_family(small_model, tmp_path, family):
    assert largest_error(tmp_path, write_model(tmp_path, family), small_model) < 1e-3


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_an_8_bit_cache_beside_the_reference(small_model, tmp_path, kv_dtype):
    """This model's log-probabilities move by 0.16 and 0.74 with those caches."""
    write_model(tmp_path, "gemma3")
    flags = tmp_path, small_model, "--dtype", "float32", "--kv-cache-dtype", kv_dtype
    errors = scores(*flags, "--device", PRESENT_GPU) - scores(*flags, "--backend", "reference")
    assert errors.abs().max() < 0.02


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(small_model, tmp_path, method):
    theirs, config = write_model(tmp_path, "gemma2"), {"method": method, "model": str(tmp_path)}
    assert largest_error(tmp_path, theirs, small_model, "--speculative-config", json.dumps(config)) < 1e-3


@pytest.mark.parametrize(
    ("family", "split"), [("qwen2_moe", "--n-cpu-moe 1"), ("gemma3", "--cpu-offload-gb 0.0004")]
)
def test_a_model_that_is_shared_with_the_cpu(small_model, tmp_path, family, split):
    assert largest_error(tmp_path, write_model(tmp_path, family), small_model, *split.split()) < 1e-3


@pytest.mark.parametrize(
    ("family", "format", "split"),
    [("qwen2", "sym_int4", ""), ("qwen2", "rot4", ""), ("qwen2_moe", "rot5", "--n-cpu-moe 1")],
)
def test_low_bit_weights_in_16_bits_beside_the_reference(small_model, tmp_path, family, format, split):
    write_model(tmp_path, family, hidden_size=192, intermediate_size=256)
    flags = tmp_path, small_model, "--load-in-low-bit", format
    errors = scores(*flags, "--device", PRESENT_GPU, *split.split()) - scores(
        *flags, "--backend", "reference"
    )
    # Medians, since a token now and then goes to another expert. The CPU rounds its inputs to 8 bits.
    assert max(part.abs().median() for part in errors.tensor_split([-len(REPLY)])) < (0.1 if split else 0.02)


@pytest.mark.parametrize("variant", ["Mixtral's GPTQ", "Qwen3's FP8", "desc_act"])
def test_a_quantized_checkpoint(small_model, tmp_path, variant):
    """Its scales are rounded to float16."""
    assert largest_error(*built(tmp_path, variant), small_model) < 0.05
