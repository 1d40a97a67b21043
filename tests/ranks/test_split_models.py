"""However a model is split, it computes what one rank does."""

import random

import pytest
import torch
from torch.testing import assert_close

from tests.quantized.test_built_variants import VARIANTS, built
from tests.support import quick_only, slow
from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import MODELS, write_model
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.base.sampling import Sampling
from xpu_llm.ipc.messages import EngineRequest, Submit

# The small models have 6 heads over 2 KV heads, or 4 over 2 in a recurrent layer.
SPLITS = [ParallelConfig(2), ParallelConfig(3), ParallelConfig(4, 2)]


def requests(reply=6, sampling=Sampling()):  # noqa: B008 (frozen)
    generator = random.Random(0)
    prompts = [generator.choices(range(300), k=length) for length in (1, 17, 60, 33)]
    return [EngineRequest(prompt, reply, sampling, top_logprobs=1, scores_prompt=True) for prompt in prompts]


def logprobs(results):
    return torch.tensor([token.logprob for result in results for token in result.scored + result.generated])


@pytest.mark.parametrize("name", quick_only(MODELS, "gemma3", "mixtral", "qwen3_5", "qwen3_next"))
def test_every_family_in_float32(tmp_path, name):
    write_model(tmp_path, name)
    alone = run_requests(make_engine(tmp_path), requests())
    for parallel in SPLITS:
        if name == "gemma4" and parallel.pipeline > 1:  # the layers that share a cache stay together
            parallel = ParallelConfig(parallel.tensor, 2, (1, 4))
        results = run_requests(make_split_engine(tmp_path, parallel, max_num_batched_tokens=37), requests())
        assert [ids(result.generated) for result in results] == [ids(result.generated) for result in alone]
        assert_close(logprobs(results), logprobs(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["llama with biases", "gemma2", "mixtral", "qwen2_moe"])
def test_ranks_that_get_no_group_or_no_expert(tmp_path, name):
    """Widths of 100 and 50 have 4 and 2 groups, and Mixtral has 4 experts."""
    write_model(tmp_path, name, head_dim=32)
    prompts = requests(reply=0)
    alone = run_requests(make_engine(tmp_path, "sym_int8", "reference", dtype="float32"), prompts)
    results = run_requests(
        make_split_engine(tmp_path, ParallelConfig(6), "sym_int8", "reference", "float32"), prompts
    )
    assert_close(logprobs(results), logprobs(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", quick_only(VARIANTS, "Mixtral's GPTQ", "Qwen3's FP8", "desc_act"))
def test_quantized_checkpoints(tmp_path, name):
    """Heads of 48 make rank 1 of 2 start within a group, and ranks 1 and 3 of 4 within a block of codes."""
    folder, _ = built(tmp_path, name)
    alone = logprobs(run_requests(make_engine(folder, None, "reference", dtype="float32"), requests(reply=0)))
    for ranks in (2, 4):
        engine = make_split_engine(folder, ParallelConfig(ranks), None, "reference", "float32")
        errors = (logprobs(run_requests(engine, requests(reply=0))) - alone).abs()
        portions = (runner.decoder.shard for runner in engine._runner.runners)
        schemes = (s for p in portions for layer in p.layers.values() for _, s in layer.schemes)
        is_widened = any(scheme.is_converted for scheme in schemes)
        assert errors.median() < 0.08 if is_widened else errors.max() < 1e-3
        if ranks == 2 and name in ("Mixtral's GPTQ", "Qwen3's FP8", "groups of 256"):
            assert not is_widened


@pytest.mark.parametrize(
    "name", ["qwen3_next", *slow("llama, tied, sharded", "gemma3", "phi4 with longrope")]
)
@pytest.mark.parametrize(
    "parallel", [ParallelConfig(3), ParallelConfig(1, 2), ParallelConfig(2, 2)], ids=["3", "1x2", "2x2"]
)
def test_batching_reuse_and_preemption_change_no_bit(tmp_path, name, parallel):
    write_model(tmp_path, name)
    batch = requests(40, Sampling(temperature=1.0, seed=3, repetition_penalty=1.2))
    roomy = make_split_engine(tmp_path, parallel, "sym_int4")
    alone = [run_requests(roomy, [request])[0].generated for request in batch]
    for swaps in (False, True):
        limits = {"kv_blocks": 9, "max_model_len": 112, "max_num_batched_tokens": 29, "swaps": swaps}
        engine = make_split_engine(tmp_path, parallel, "sym_int4", **limits)
        for result, expected in zip(run_requests(engine, batch), alone, strict=True):
            assert result.generated == expected, f"{swaps=}"
        assert engine.scheduler.preemptions > 0


def test_a_pipeline_has_a_step_in_each_stage_and_survives_an_abort(tmp_path):
    write_model(tmp_path, "qwen3_5")
    engine = make_split_engine(tmp_path, ParallelConfig(1, 3))
    for index, request in enumerate(requests(20)[:3]):
        engine.submit(Submit(index, request))
    for _ in range(3):
        engine.launch()
        outputs = engine.collect()
    assert [output.request_id for output in outputs] == [0]
    assert len(engine._in_flight) == 2
    engine.abort(1)
    finished = set()
    while engine.busy:
        engine.launch()
        finished |= {output.request_id for output in engine.collect() if output.finish_reason}
    assert finished == {0, 2}
