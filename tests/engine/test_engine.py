import random
from hashlib import blake2b

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import slow
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import ids, make_engine, run_requests
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.sampler import LogitsRequest, uniforms
from xpu_llm.ipc.messages import EngineRequest


def mixed_jobs():
    generator = random.Random(0)
    shared = generator.choices(range(100, 9000), k=70)
    samplings = [
        Sampling(),
        Sampling(temperature=1.0, seed=1),
        Sampling(temperature=0.9, top_p=0.9, top_k=50, seed=2),
        Sampling(temperature=1.2, repetition_penalty=1.2, frequency_penalty=0.5, seed=3),
    ]
    return [
        EngineRequest(
            shared + generator.choices(range(100, 9000), k=own),
            48,
            sampling,
            top_logprobs=3,
            scores_prompt=own == 60,
        )
        for own, sampling in zip((1, 45, 20, 60), samplings, strict=True)
    ]


def content(results):
    return [(result.scored, result.generated, result.finish_reason) for result in results]


@pytest.fixture(scope="module")
def alone(small_model):
    engine = make_engine(small_model, "sym_int4", reuse_prefixes=False)
    return content(run_requests(engine, [request])[0] for request in mixed_jobs())


@pytest.mark.parametrize(
    "limits",
    [
        {"reuse_prefixes": False},
        {"reuse_prefixes": False, "max_num_batched_tokens": 13, "block_size": 32, "threads": 1},
    ],
    ids=["batched", "chunked"],
)
def test_tokens_and_scores_are_the_same_as_alone(small_model, alone, limits):
    assert content(run_requests(make_engine(small_model, "sym_int4", **limits), mixed_jobs())) == alone


def test_they_are_the_same_from_a_reused_prefix(small_model, alone):
    engine = make_engine(small_model, "sym_int4")
    together, again = run_requests(engine, mixed_jobs()), run_requests(engine, mixed_jobs())
    assert [result.reused_tokens for result in together] == [0, 64, 64, 0]
    assert [result.reused_tokens for result in again] == [64, 112, 80, 0]
    assert content(together) == content(again) == alone


@pytest.mark.parametrize(
    "settings",
    [
        *slow({"reuse_prefixes": False}),
        {"overlap": True},
        *slow({"swaps": True}),
        {"swaps": True, "overlap": True, "reuse_prefixes": False, "block_size": 7, "kv_blocks": 32},
    ],
    ids=["recomputed", "overlapped", "swapped", "swapped_in_odd_blocks"],
)
def test_they_are_the_same_after_preemption(small_model, alone, settings):
    engine = make_engine(small_model, "sym_int4", **{"kv_blocks": 14} | settings)
    assert content(run_requests(engine, mixed_jobs())) == alone
    assert engine.scheduler.preemptions > 0


def test_a_stop_token_ends_the_reply(tmp_path):
    write_checkpoint(tmp_path)
    engine = make_engine(tmp_path)
    tokens = ids(run_requests(engine, [EngineRequest([1, 2], 8)])[0].generated)
    (result,) = run_requests(engine, [EngineRequest([1, 2], 8, stop_tokens=frozenset([tokens[3]]))])
    assert (ids(result.generated), result.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


@pytest.mark.parametrize("format", ["float32", "sym_int4"])
def test_nan_fails_its_own_request_and_no_other(tmp_path, format):
    write_checkpoint(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][200] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine, healthy = make_engine(tmp_path, format, kv_blocks=2), EngineRequest([1, 2, 3], 5, top_logprobs=0)
    expected = run_requests(engine, [healthy])
    failed, *others = run_requests(engine, [EngineRequest([200] * 12, 3), healthy, healthy])
    assert "NaN" in failed.error
    assert content(others) == 2 * content(expected)


def test_draws_are_uniform_and_differ_by_seed_and_position():
    settings = [Sampling(temperature=1, seed=seed) for seed in range(100)]
    draws = torch.tensor(
        uniforms([LogitsRequest(0, None, None, each, at) for each in settings for at in range(100)])
    )
    assert draws[307] == int.from_bytes(blake2b(b"3 7", digest_size=3).digest()) / (1 << 24)  # as released
    assert draws.histc(10, 0, 1).sub(1000).abs().max() < 120
    assert len(draws.unique()) > 9980
