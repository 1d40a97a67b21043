"""Whole models on the GPU in this machine, against transformers on the CPU."""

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


def largest_error(folder, theirs, tokenizer, *more_flags):
    """Of the log-probabilities of a prompt in two chunks, and of its reply."""
    flags = "--dtype float32 --max-model-len 128 --max-num-seqs 2 --max-num-batched-tokens 64"
    with serving(
        folder, "--tokenizer", tokenizer, "--device", PRESENT_GPU, *flags.split(), *more_flags
    ) as server:
        body = {"prompt": PROMPT, "echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
        body |= {"temperature": 0, "logit_bias": {7: 100}}
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
        assert "Warning" not in server.log
    assert choice["token_ids"] == [7] * 16
    tokens = torch.tensor([PROMPT + choice["token_ids"]])
    with torch.no_grad():
        expected = theirs(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    return float((torch.tensor(choice["logprobs"]["token_logprobs"][1:]) - expected).abs().max())


@pytest.mark.parametrize("family", ["gemma2", "phi3", "qwen2_moe", "qwen3_5_moe"])
def test_a_family(small_model, tmp_path, family):
    assert largest_error(tmp_path, write_model(tmp_path, family), small_model) < 1e-3


@pytest.mark.parametrize(("kv_dtype", "bound"), [("int8", 0.05), ("fp8", 0.5)])
def test_an_8_bit_cache(small_model, tmp_path, kv_dtype, bound):
    theirs = write_model(tmp_path, "gemma3")
    assert 1e-5 < largest_error(tmp_path, theirs, small_model, "--kv-cache-dtype", kv_dtype) < bound


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_speculation(small_model, tmp_path, method):
    theirs, config = write_model(tmp_path, "gemma2"), {"method": method, "model": str(tmp_path)}
    assert largest_error(tmp_path, theirs, small_model, "--speculative-config", json.dumps(config)) < 1e-3


@pytest.mark.parametrize("variant", ["Mixtral's GPTQ", "Qwen3's FP8", "desc_act"])
def test_a_quantized_checkpoint(small_model, tmp_path, variant):
    """Its scales are rounded to float16."""
    assert largest_error(*built(tmp_path, variant), small_model) < 0.05
