"""Whole models with an 8-bit KV cache."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.test_families import replies, requests
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.plans import planned
from xpu_llm.ipc.messages import EngineRequest


@pytest.mark.parametrize(("name", "kv_dtype"), [("gemma3", "int8"), ("qwen3_5", "float8_e4m3fn")])
@pytest.mark.parametrize("blocks", [{"kv_blocks": 12}, {"block_size": 7, "kv_blocks": 26}], ids=["16", "7"])
def test_replies_are_the_same_when_chunked_and_swapped(tmp_path, name, kv_dtype, blocks):
    write_model(tmp_path, name)
    alone = make_engine(tmp_path, kv_dtype=kv_dtype, reuse_prefixes=False)
    crowded = make_engine(
        tmp_path, kv_dtype=kv_dtype, swaps=True, max_model_len=176, max_num_batched_tokens=13, **blocks
    )
    assert replies(crowded, requests()) == [replies(alone, [request])[0] for request in requests()]
    assert crowded.scheduler.preemptions > 0


@pytest.mark.slow
def test_a_real_models_distributions_hardly_move(small_model):
    tokens = AutoTokenizer.from_pretrained(small_model).encode(pytest.raises.__doc__)[:128]

    def log_probabilities(kv_dtype):
        engine = make_engine(small_model, kv_dtype=kv_dtype, max_num_seqs=128)
        run_requests(engine, [EngineRequest(tokens, 0, top_logprobs=0, scores_prompt=True)])
        return engine._runner.sampler.logits[: len(tokens) - 1].log_softmax(1)

    exact = log_probabilities("float32")
    int8, fp8 = (
        torch.nn.functional.kl_div(log_probabilities(name), exact, reduction="batchmean", log_target=True)
        for name in ("int8", "float8_e4m3fn")
    )
    assert 0 < int8 < 0.001 < fp8 < 0.05


@pytest.mark.parametrize(("name", "times"), [("fp8", 2), ("fp8_e5m2", 2), ("int8", 2 * 128 / 130)])
def test_the_same_memory_holds_twice_the_tokens(name, times):
    wide, narrow = (
        planned("Llama-3.1-8B-Instruct", f"--device rtx-4090 --kv-cache-dtype {n}") for n in ("fp16", name)
    )
    assert wide.kv_bytes_per_token / narrow.kv_bytes_per_token == pytest.approx(times)
    assert narrow.limits.kv_tokens / wide.limits.kv_tokens == pytest.approx(times, rel=0.06)
