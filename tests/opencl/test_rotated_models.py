"""Random models in rot4, beside the CPU backend, which gets the same weights."""

import json
import math
import random
from statistics import median

import pytest

from tests.support.completions import command, complete
from tests.support.engines import make_engine, run_requests
from tests.support.families import write_model
from tests.support.opencl import ON_THE_CPU
from tests.support.servers import serving
from xpu_llm.base.run import Offload, ParallelConfig
from xpu_llm.ipc.messages import EngineRequest

pytestmark = pytest.mark.slow
PROMPT = random.Random(0).choices(range(301), k=90)
# Groups of both sizes, some padded, and heads that attention can rotate by itself.
SHAPE = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4}


def assert_agrees(ours, on_cpu, unrounded):
    """Medians, since a token now and then goes to another expert."""
    near, far = (median(abs(a - b) for a, b in zip(own, on_cpu, strict=True)) for own in (ours, unrounded))
    assert near < far / 4


def scores(engine):
    (result,) = run_requests(engine, [EngineRequest(PROMPT, 1, top_logprobs=0, scores_prompt=True)])
    return [token.logprob for token in result.scored]


@pytest.mark.parametrize(
    ("name", "split"), [("llama", ()), ("qwen2_moe", ()), ("qwen2_moe", ("--n-cpu-moe", 1))]
)
def test_a_server_agrees_with_the_cpu_backend_within_its_plan(small_model, tmp_path, layer, name, split):
    write_model(folder := tmp_path / "model", name, **SHAPE)
    flags = folder, "--tokenizer", small_model, "--load-in-low-bit", "rot4", "--max-model-len", 128
    flags += "--max-num-seqs", 2, "--max-num-batched-tokens", 40
    scoring = {"prompt": PROMPT, "echo": True, "max_tokens": 1}
    with serving(*flags) as server:
        on_cpu = complete(server, **scoring)[1][:-1]
    flags += *ON_THE_CPU, *split
    planned = json.loads(command("plan", *flags, "--json").stdout)
    card = planned["per_device"]
    assert not split or planned["offload"]["streams"]
    with serving(*flags, env=layer.env) as server:
        assert_agrees(complete(server, **scoring)[1][:-1], on_cpu, scores(make_engine(folder)))
        # Decoding takes other tiles than a prompt does.
        tokens, decoded = complete(server, prompt=PROMPT[:50])
        if not split:  # else a step's size decides which device has an expert
            assert complete(server, **scoring | {"prompt": PROMPT[:50] + tokens})[1][49:-1] == decoded
        assert "Warning" not in server.log
        allocated = sum(map(int, layer.take("allocations")))
        assert allocated == card["peak_bytes"] - card["reserves"]["driver and kernels"]


def test_offloaded_experts_agree_on_the_cpu_and_streamed(tmp_path, caplog):
    write_model(tmp_path, "qwen2_moe", **SHAPE)
    on_cpu, unrounded = (scores(make_engine(tmp_path, format)) for format in ("rot4", "float32"))
    parallel = ParallelConfig(offload=Offload((5, 11), streams=True))
    engine = make_engine(
        tmp_path, "rot4", "opencl", reuse_prefixes=False, max_num_batched_tokens=40, parallel=parallel
    )
    results = []
    for least_streamed_tokens in (math.inf, 4):
        engine._runner.decoder.context.cpu_experts.least_streamed_tokens = least_streamed_tokens
        results.append(scores(engine))
        assert_agrees(results[-1], on_cpu, unrounded)
    assert results[0] != results[1]
    assert "Warning" not in caplog.text
