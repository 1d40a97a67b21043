"""Drafts change no bit of a reply on the CPU, and save steps."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from xpu_llm.base.sampling import Sampling
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.spec.speculation import Speculation

SPECULATION = Speculation(most_drafts=6)
TEXT = "def area(width, height):\n    if width < 0:\n        raise ValueError(width)\n    return height\n"


def requests():
    """The biases leave so few tokens that replies repeat themselves."""
    prompts = [random.Random(length).choices(range(3, 9), k=length) for length in (5, 70, 18, 41, 9)]
    few = dict.fromkeys((3, 4, 5), 1000.0)
    penalized = Sampling(temperature=0.8, top_k=2, frequency_penalty=0.05, repetition_penalty=1.01, seed=1)
    return [
        EngineRequest(prompts[0], 60, top_logprobs=2, scores_prompt=True),
        EngineRequest(prompts[1], 50, penalized, top_logprobs=0, logit_bias=few),
        EngineRequest(
            prompts[2], 70, Sampling(temperature=20.0, seed=2), frozenset([5]), logit_bias=few, min_tokens=31
        ),
        EngineRequest(prompts[3], 40, logit_bias=few),
        EngineRequest(prompts[4], 2),
    ]


def outcomes(engine, batch):
    return [(result.scored, result.generated, result.finish_reason) for result in run_requests(engine, batch)]


@pytest.fixture(
    scope="module", params=["mixtral", "gemma3", "phi4 with longrope", "qwen3_5", "nemotron_h", "lfm2"]
)
def model(request, tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("family"), request.param, dtype=torch.bfloat16)
    return folder, outcomes(make_engine(folder, "sym_int4"), requests())


@pytest.mark.parametrize("drafter", ["lookup", "itself"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 9, "block_size": 7, "kv_blocks": 20, "max_model_len": 128, "swaps": True},
    ],
    ids=["roomy", "crowded"],
)
def test_tokens_and_scores_are_the_same(model, drafter, settings):
    folder, expected = model
    draft = folder if drafter == "itself" else None
    engine = make_engine(folder, "sym_int4", speculation=SPECULATION, draft=draft, **settings)
    assert outcomes(engine, requests()) == expected
    counts = engine.stats().counts
    assert 0 < counts.accepted_tokens < counts.drafted_tokens
    assert (counts.preemptions > 0) == bool(settings)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, family, temperature):
    """So the draft model's cache, positions and draws are those of an ordinary run."""
    write_model(tmp_path, family)
    engine = make_engine(
        tmp_path, speculation=replace(SPECULATION, looks_up=False), draft=tmp_path, max_num_batched_tokens=32
    )
    run_requests(
        engine, [EngineRequest(range(seed, 90), 80, Sampling(temperature, seed=seed)) for seed in range(3)]
    )
    assert engine.stats().counts.accepted_tokens == engine.stats().counts.drafted_tokens > 100


@pytest.mark.parametrize(("vocab_size", "draft_vocab_size"), [(301, 320), (320, 301)])
def test_the_vocabularies_may_be_padded_differently(tmp_path, vocab_size, draft_vocab_size):
    write_model(large := tmp_path / "large", "gemma", vocab_size=vocab_size)
    write_model(small := tmp_path / "small", "gemma3", vocab_size=draft_vocab_size)
    batch = [EngineRequest([vocab_size - 1] * 3, 150, Sampling(temperature=9.0, seed=1))]
    engine = make_engine(large, speculation=SPECULATION, draft=small)
    assert outcomes(engine, batch) == outcomes(make_engine(large), batch)
    assert engine.stats().counts.drafted_tokens > 0


def test_a_real_model_copies_code_in_half_the_steps(small_model):
    prompt = AutoTokenizer.from_pretrained(small_model).encode(f"{TEXT}\n" * 4 + "def area")
    plain, drafting = (make_engine(small_model, "sym_int4", speculation=s) for s in (None, Speculation()))
    (expected,), (result,) = (
        run_requests(engine, [EngineRequest(prompt, 24)]) for engine in (plain, drafting)
    )
    assert ids(result.generated) == ids(expected.generated)
    assert drafting.stats().counts.accepted_tokens >= 12
