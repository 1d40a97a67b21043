"""--speculative-config in plans and in real servers."""

import json
import re
import shlex

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.plans import SHAPES, planned, spec_of, write_config
from tests.support.servers import serving
from xpu_llm.cli.main import main
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.suggestions import suggestions

LARGE = "Qwen2.5-7B-Instruct"
SMALL = SHAPES[LARGE] | {"num_hidden_layers": 3, "vocab_size": 151936}
LOOKUP = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'
NONE = "--speculative-config", '{"method": "none"}'
# Random weights then repeat themselves.
BODY = {"prompt": [5, 6, 7], "max_tokens": 300, "temperature": 0.5, "seed": 3, "ignore_eos": True}
BODY |= {"logit_bias": {"40": 100, "41": 98.5}, "return_token_ids": True}


@pytest.fixture
def drafting(tmp_path):
    write_config(tmp_path, SMALL)
    return f'--speculative-config {{"model":"{tmp_path}"}}'


def plan_for(folder, config, model=LARGE):
    (folder := folder / "large").mkdir()
    return main(
        ["plan", str(write_config(folder, model)), "--device", "h200", "--speculative-config", config]
    )


@pytest.mark.parametrize("parallel", ["", "-tp 2", "-pp 2"])
def test_the_first_rank_alone_holds_the_draft_model(drafting, parallel):
    sizes = "--device h200 --max-model-len 4096 --num-gpu-blocks-override 512"
    without, with_draft = (planned(LARGE, f"{sizes} {parallel} {flag}") for flag in ("", drafting))
    alone = planned(spec_of(SMALL), f"{sizes} --load-in-low-bit sym_int4").device.by_kind
    for kind in (Kind.WEIGHTS, Kind.KV_CACHE, Kind.ACTIVATIONS):
        assert with_draft.of_rank(0).by_kind[kind] == without.of_rank(0).by_kind[kind] + alone[kind]
    assert not parallel or with_draft.of_rank(1) == without.of_rank(1)


def test_a_refusal_offers_to_do_without_the_draft_model(drafting):
    sizes = "--device cpu --load-in-low-bit sym_int4 --max-model-len 512"
    sizes += " --max-num-seqs 1 --max-num-batched-tokens 16"
    words = f"{sizes} --memory-limit {planned(LARGE, sizes).device.peak_bytes} {drafting}"
    refused = planned(LARGE, words)
    assert not refused.fits
    (flags,) = (found.flags for found in suggestions(refused) if found.cost == "no draft model (slower)")
    assert planned(LARGE, " ".join([words, *flags])).fits


def test_the_plans_command_keeps_the_flag(tmp_path, capsys):
    assert plan_for(tmp_path, LOOKUP) == 0
    assert LOOKUP in shlex.split(re.search(r"xpu-llm serve .*", capsys.readouterr().out, re.DOTALL)[0])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{method: ngram}", "JSON object"),
        ("[]", "JSON object"),
        ("{}", "needs"),
        ('{"method": "draft_model"}', 'needs a "model"'),
        ('{"method": 5}', "method must be a string"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "num_speculative_tokens"),
        ('{"method": "ngram", "num_speculative_tokens": true}', "whole number"),
        ('{"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 2}', "more than"),
        ('{"model": "./nowhere"}', "draft model.*does not exist"),
        ('{"model": "HERE", "quantization": "int3"}', "draft model.*int3"),
    ],
)
def test_bad_settings_are_named(tmp_path, capsys, config, cause):
    write_config(tmp_path, SMALL)
    assert plan_for(tmp_path, config.replace("HERE", str(tmp_path))) == 2
    assert re.search(cause, capsys.readouterr().err)


def test_an_unsuitable_draft_model_is_named(tmp_path, capsys):
    write_config(tmp_path, SMALL | {"vocab_size": 32000})
    assert plan_for(tmp_path, json.dumps({"model": str(tmp_path)})) == 2
    assert "share a tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "notice"),
    [
        ('{"method": "eagle3", "model": "no/such"}', "not eagle3"),
        ('{"model": "[ngram]", "num_speculative_token": 3}', "Did you mean num_speculative_tokens"),
    ],
)
def test_what_has_no_effect_is_named_and_stops_nothing(tmp_path, capsys, config, notice):
    assert plan_for(tmp_path, config) == 0
    assert notice in " ".join(capsys.readouterr().out.split())


def counter(server, name):
    return float(
        re.search(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", server.http.get("/metrics").text, re.M)[1]
    )


def streamed(server, body, midway=lambda: None):
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        chunks = []
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line[5:])["choices"])
                if len(chunks) == 20:
                    midway()
        return chunks


@pytest.fixture(scope="module")
def tiny(small_model, tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), "qwen2", max_position_embeddings=1 << 14)
    return folder, "--tokenizer", small_model, "--max-num-seqs", 2


def test_streams_are_the_same_chunk_by_chunk_and_through_a_restart(tiny):
    long = BODY | {"max_tokens": 6000}
    bodies = [
        BODY | {"logprobs": 2},
        BODY | {"stop": "99"},
        BODY | {"structured_outputs": {"regex": "[89]{40}"}},
    ]
    with serving(*tiny, *NONE) as plain, serving(*tiny, "--speculative-config", LOOKUP) as server:
        for body in bodies:
            assert streamed(server, body) == streamed(plain, body)
        accepted = counter(server, "accepted_tokens")
        assert accepted <= counter(server, "draft_tokens")
        assert streamed(server, long, server.engine.kill) == streamed(plain, long)
        assert "The engine is back" in server.log
        assert counter(server, "accepted_tokens") > accepted


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["", "-tp 2", "-pp 2"])
def test_a_draft_model_serves_through_a_restart(tiny, parallel):
    write_checkpoint(small := tiny[0] / "small", "qwen2", num_hidden_layers=1)
    config, body = json.dumps({"model": str(small)}), BODY | {"max_tokens": 3000}
    with serving(*tiny, *parallel.split(), *NONE) as plain:
        expected = streamed(plain, body)
    with serving(*tiny, *parallel.split(), "--speculative-config", config) as server:
        assert "The draft model in sym_int4 takes" in server.log
        assert streamed(server, body, server.ranks[0].kill) == expected
        assert "The engine is back" in server.log
