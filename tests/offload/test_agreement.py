"""Models that are split between the OpenCL backend and the CPU, against transformers."""

import math
import random

import pytest
from torch.testing import assert_close

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import MIXTURES, write_model
from tests.support.oracle import logprobs, round_weights
from xpu_llm.base.run import Offload, ParallelConfig
from xpu_llm.checkpoint.model_config import read_model_spec
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.models.offload import placement
from xpu_llm.quant.formats import RequestedPrecision

pytestmark = pytest.mark.slow


def requests():
    generator = random.Random(0)
    prompts = [generator.choices(range(301), k=length) for length in (1, 17, 90)]
    return [EngineRequest(prompt, 8, top_logprobs=0, scores_prompt=True) for prompt in prompts]


def split_engine(folder, format, offload):
    parallel = ParallelConfig(offload=offload)
    return make_engine(
        folder, format, "opencl", reuse_prefixes=False, max_num_batched_tokens=37, parallel=parallel
    )


def some_experts(folder):
    """The last layer gives up all of its experts, and the others about half."""
    *others, last = read_model_spec(folder / "config.json").experts
    return Offload((*(count // 2 for count in others), last), streams=True)


def cpu_experts(engine):
    return engine._runner.decoder.context.cpu_experts


def assert_agrees(model, engine):
    for request, result in zip(batch := requests(), run_requests(engine, batch), strict=True):
        ours, theirs, greedy = logprobs(model, request, result)
        assert_close(ours, theirs, atol=1e-3, rtol=0)
        assert ids(result.generated) == greedy


@pytest.mark.parametrize("name", MIXTURES)
def test_split_experts_equal_transformers_on_the_cpu_and_streamed(tmp_path, name, caplog):
    model = write_model(tmp_path, name)
    engine = split_engine(tmp_path, "float32", some_experts(tmp_path))
    for least_streamed_tokens in (math.inf, 4):
        cpu_experts(engine).least_streamed_tokens = least_streamed_tokens
        assert_agrees(model, engine)
    assert "Warning" not in caplog.text


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "phi4 with longrope"])
def test_whole_layers_on_the_cpu_equal_transformers(tmp_path, name):
    model = write_model(tmp_path, name)
    layers = tuple(range(model.config.num_hidden_layers - 1))
    assert_agrees(model, split_engine(tmp_path, "float32", Offload(layers=layers)))


def test_a_gpu_may_hold_no_layer_at_all(tmp_path):
    model = write_model(tmp_path, "llama")
    layers = tuple(range(model.config.num_hidden_layers))
    assert_agrees(model, split_engine(tmp_path, "float32", Offload(layers=layers)))


@pytest.mark.parametrize("format", ["float32", "sym_int4"])
def test_experts_follow_use_and_the_model_stays_the_same(tmp_path, monkeypatch, format, caplog):
    monkeypatch.setattr(placement, "_STEPS_PER_EXCHANGE", 1)
    monkeypatch.setattr(placement, "_LEAST_LEAD", 1)
    model = write_model(tmp_path, "qwen3_5_moe")
    engine = split_engine(tmp_path, format, some_experts(tmp_path))
    (experts := cpu_experts(engine)).least_streamed_tokens = math.inf
    run_requests(engine, [EngineRequest([token] * 30, 2) for token in (7, 8)])
    assert experts.placement.exchanges > 0
    if format == "float32":
        assert_agrees(model, engine)
        return
    request = requests()[-1]
    results = []
    for experts.least_streamed_tokens in (math.inf, 4):
        results += run_requests(engine, [request])
    unrounded = [logprobs(model, request, result) for result in results]
    round_weights(model, RequestedPrecision(format).resolve("float32"))
    for result, (ours, far, _) in zip(results, unrounded, strict=True):
        # Medians, since a token now and then goes to another expert.
        assert (ours - logprobs(model, request, result)[1]).abs().median() < (ours - far).abs().median() / 4
    assert "Warning" not in caplog.text
