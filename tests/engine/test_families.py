"""Windows, experts and states change no bit of a reply under batching, reuse, preemption or saving."""

import random

import pytest
import torch

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from tests.support.plans import SHAPES, write_config
from xpu_llm.base.errors import InputError
from xpu_llm.base.sampling import Sampling
from xpu_llm.ipc.messages import EngineRequest, Submit
from xpu_llm.transformers import AutoModelForCausalLM

NAMES = ["mixtral", "gemma3 with vision", "phi4 with longrope", "qwen3_next", "qwen3_5 with vision"]
NAMES += ["nemotron_h", "gemma4"]
SLOW = [
    "gemma4_moe",
    "gpt_oss",
    "deepseek_v3",
    "granitemoehybrid",
    "lfm2_moe",
    "llama4",
    "ministral3",
    "muse_glimmer",
]


def requests():
    generator = random.Random(0)
    shared = generator.choices(range(301), k=70)
    prompts = [
        shared[:length] + generator.choices(range(301), k=own)
        for length, own in ((9, 1), (70, 45), (70, 3), (40, 60))
    ]
    return [
        EngineRequest(p, 60, Sampling(temperature=1.0, seed=seed), top_logprobs=1)
        for seed, p in enumerate(prompts)
    ]


def replies(engine, batch):
    return [result.generated for result in run_requests(engine, batch)]


@pytest.fixture(
    scope="module", params=[*NAMES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def model(request, tmp_path_factory):
    """Its folder, and the replies that each request gets alone."""
    write_model(folder := tmp_path_factory.mktemp("family"), request.param, dtype=torch.bfloat16)
    engine = make_engine(folder, "sym_int4", reuse_prefixes=False)
    return folder, [replies(engine, [engine_request])[0] for engine_request in requests()]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_batched_tokens": 13, "state_snapshots": 1},
        {"overlap": True, "reuse_prefixes": False},
        {"swaps": True, "overlap": True},
        {
            "swaps": True,
            "reuse_prefixes": False,
            "block_size": 7,
            "kv_blocks": 26,
            "max_num_batched_tokens": 9,
        },
    ],
    ids=["chunked", "recomputed", "swapped", "swapped_in_odd_blocks"],
)
def test_replies_are_the_same_in_a_crowded_cache(model, settings):
    folder, alone = model
    engine = make_engine(folder, "sym_int4", **{"kv_blocks": 14, "max_model_len": 176} | settings)
    assert replies(engine, requests()) == replies(engine, requests()) == alone
    assert engine.scheduler.preemptions > 0


def test_a_next_turn_rereads_less_than_a_block_and_gets_the_same_reply(model):
    folder, alone = model
    engine = make_engine(folder, "sym_int4")
    run_requests(engine, requests())
    turns = [
        EngineRequest([*request.prompt, *ids(reply), 5, 6], 4, top_logprobs=1)
        for request, reply in zip(requests(), alone, strict=True)
    ]
    results = run_requests(engine, turns)
    assert [result.reused_tokens for result in results] == [
        (len(turn.prompt) - 3) // 16 * 16 for turn in turns
    ]
    assert [r.generated for r in results] == replies(
        make_engine(folder, "sym_int4", reuse_prefixes=False), turns
    )


def test_a_saved_model_gives_the_same_replies(model, tmp_path):
    folder, alone = model
    make_engine(folder, "sym_int4", save_path=tmp_path)
    assert replies(make_engine(tmp_path, None), requests()) == alone


@pytest.mark.parametrize("name", ["phi3", "gemma3 with vision", "qwen3_5 with vision"])
def test_the_api_opens_what_the_engine_saved(tmp_path, name):
    write_model(tmp_path / "source", name)
    engine, prompt = (
        make_engine(tmp_path / "source", "sym_int8", save_path=tmp_path / "saved"),
        list(range(1, 50)),
    )
    (result,) = run_requests(engine, [EngineRequest(prompt, 0, top_logprobs=0, scores_prompt=True)])
    with torch.no_grad():
        logits = AutoModelForCausalLM.load_low_bit(tmp_path / "saved")(torch.tensor([prompt])).logits[0]
    theirs = logits[:-1].log_softmax(1)[range(48), prompt[1:]]
    assert (torch.tensor([token.logprob for token in result.scored]) - theirs).abs().mean() < 0.06


def test_the_api_says_that_it_cannot_hold_low_bit_experts(tmp_path):
    write_model(tmp_path / "source", "qwen3_moe")
    make_engine(tmp_path / "source", "sym_int4", save_path=tmp_path / "saved")
    with pytest.raises(InputError, match="low-bit experts"):
        AutoModelForCausalLM.load_low_bit(tmp_path / "saved")


def test_a_window_serves_a_context_many_times_its_cache(tmp_path):
    write_model(tmp_path, "mistral")
    engine = make_engine(tmp_path, max_num_seqs=1, max_num_batched_tokens=16)
    assert engine._runner.decoder.tensors["layers.0.kv_cache"].shape[2] == 80  # a window of 33, and a step
    request = EngineRequest([n % 301 for n in range(480)], 32, top_logprobs=0)
    assert replies(engine, [request]) == replies(make_engine(tmp_path), [request])


def test_random_weights_spread_greedy_tokens_over_the_experts(tmp_path):
    sizes = {"hidden_size": 512, "num_hidden_layers": 8, "moe_intermediate_size": 32, "vocab_size": 8192}
    write_config(
        tmp_path,
        SHAPES["Qwen3-235B-A22B-FP8"] | sizes | {"quantization_config": None, "num_attention_heads": 4},
    )
    engine, used = make_engine(tmp_path, "sym_int4", dummy=True), set()
    engine.submit(Submit(0, EngineRequest(list(range(32)), 64)))
    while engine.busy:
        engine.launch()
        engine.collect()
        used.update(engine._runner.decoder.tensors["step.scores"][0].topk(8).indices.tolist())
    assert len(used) > 100  # of 128
