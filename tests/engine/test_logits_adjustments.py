"""Biases, min_tokens and grammars, through a real engine."""

import json
import re
import threading

import jsonschema
import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from tests.support.threaded_ranks import make_split_engine
from xpu_llm.base.run import ParallelConfig
from xpu_llm.base.sampling import Sampling
from xpu_llm.base.sizes import GIB
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.engine import open_grammars
from xpu_llm.engine.grammar import Grammar, grammar_tokenizer
from xpu_llm.engine.grammar_trial import with_note
from xpu_llm.frontend.structured_output.grammars import (
    choice_grammar,
    json_grammar,
    lark_grammar,
    regex_grammar,
    vocabulary_of,
)
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineRequest, Submit

VOCAB_SIZE = 49152
ENDS = frozenset({0, 2})
PROMPT = list(range(1000, 1020))
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög", "🐟"]}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
PHONE = r"\+\d{2} (\d{3}-){6}\d{4}"


@pytest.fixture(scope="module")
def tokenizer(small_model):
    return Tokenizer(ModelSource(str(small_model)), None, False)


@pytest.fixture(scope="module")
def taught(tokenizer):
    def teach(engine, vocab_size=VOCAB_SIZE):
        engine.grammars.learn(vocabulary_of(tokenizer, vocab_size))
        return engine

    return teach


@pytest.fixture(scope="module")
def engine(small_model, taught):
    return taught(make_engine(small_model, "sym_int4"))


@pytest.fixture(scope="module")
def text(tokenizer):
    return lambda result: tokenizer.backend.decode(ids(result.generated))


def hot(seed):
    return Sampling(temperature=1.0, seed=seed)


def mixed_jobs():
    person, phone = json_grammar(PERSON, ""), regex_grammar(PHONE, "")
    return [
        EngineRequest(PROMPT, 120, hot(1), ENDS, grammar=person, top_logprobs=1),
        EngineRequest(PROMPT[::-1], 60, hot(2), ENDS, grammar=phone),
        EngineRequest(PROMPT[3:], 40, hot(3), ENDS, logit_bias={2: 100, 500: 8}, min_tokens=30),
        EngineRequest(
            PROMPT[5:], 120, Sampling(1.5, top_p=0.9, repetition_penalty=1.3, seed=4), grammar=person
        ),
    ]


def content(results):
    return [(result.generated, result.finish_reason, result.error) for result in results]


@pytest.fixture(scope="module")
def alone(engine):
    return [run_requests(engine, [request])[0] for request in mixed_jobs()]


def test_replies_keep_to_their_constraints(alone, text):
    assert {result.finish_reason for result in alone} == {"stop"}
    jsonschema.validate(json.loads(text(alone[0])), PERSON)
    assert re.fullmatch(PHONE, text(alone[1]))
    assert ids(alone[2].generated).index(2) == 30
    jsonschema.validate(json.loads(text(alone[3])), PERSON)


@pytest.mark.parametrize(
    "settings",
    [{"overlap": True}, {"kv_blocks": 10}, {"kv_blocks": 10, "swaps": True, "overlap": True}],
    ids=["overlap", "recompute", "swap"],
)
def test_they_are_the_same_as_alone(small_model, taught, alone, settings):
    engine = taught(make_engine(small_model, "sym_int4", max_model_len=160, **settings))
    assert content(run_requests(engine, mixed_jobs())) == content(alone)
    assert bool(engine.scheduler.preemptions) == ("kv_blocks" in settings)
    assert not engine.grammars.compiled


@pytest.mark.parametrize("delivered", [1, 9])
def test_they_go_on_after_a_restart(engine, alone, delivered):
    for request, whole in zip(mixed_jobs(), alone, strict=True):
        engine.submit(Submit(0, request, ids(whole.generated[:delivered])))
        rest = []
        while engine.busy:
            engine.launch()
            rest += [token for output in engine.collect() for token in output.generated]
        assert rest == whole.generated[delivered:]


@pytest.mark.parametrize(
    "parallel", [ParallelConfig(tensor=2), ParallelConfig(pipeline=2)], ids=["tensor", "pipeline"]
)
def test_several_ranks_and_a_padded_vocabulary(tmp_path, taught, text, parallel):
    write_model(tmp_path, "llama", vocab_size=(padded := VOCAB_SIZE + 78))
    engine = taught(make_split_engine(tmp_path, parallel), padded)
    requests = [
        replace(request, logit_bias=request.logit_bias | {padded - 1: 50}) for request in mixed_jobs()[1:3]
    ]
    phone, biased = run_requests(engine, requests)
    assert re.fullmatch(PHONE, text(phone))
    assert max(ids(phone.generated)) < VOCAB_SIZE
    assert ids(biased.generated) == [padded - 1] * 30 + [2]


def test_scores_stay_the_models_own(engine):
    steered = EngineRequest(PROMPT, 1, top_logprobs=3, logit_bias={777: 100})
    requests = [
        EngineRequest(PROMPT, 1, top_logprobs=3),
        steered,
        replace(steered, grammar=choice_grammar(["x"], "")),
    ]
    plain, biased, masked = (result.generated[0] for result in run_requests(engine, requests))
    assert plain.top_logprobs == biased.top_logprobs == masked.top_logprobs
    assert biased.id == 777
    assert biased.logprob < plain.logprob - 1


@pytest.mark.parametrize(
    ("pattern", "settings", "expected", "reason"),
    [
        ("7{3}", {"stop_tokens": frozenset()}, "777", "stop"),
        ("7{3}", {"min_tokens": 8}, "777", "stop"),
        ("7{3}", {"max_tokens": 3}, "777", "stop"),
        ("7{3}", {"max_tokens": 2}, "77", "length"),
        ("7{2,}", {"logit_bias": {0: 100}}, "77", "stop"),
        ("7{2,}", {"logit_bias": {2: 100}, "min_tokens": 5}, "77777", "stop"),
        ("7+", {"logit_bias": {2: 100}, "stop_tokens": frozenset()}, "7" * 8, "length"),
        ("", {}, "", "stop"),
    ],
)
def test_how_a_reply_ends(engine, text, pattern, settings, expected, reason):
    request = replace(
        EngineRequest(PROMPT, 8, stop_tokens=ENDS, grammar=regex_grammar(pattern, "")), **settings
    )
    (result,) = run_requests(engine, [request])
    assert (text(result), result.finish_reason) == (expected, reason)


def test_a_prompt_is_scored_though_its_grammar_allows_no_reply(engine):
    request = EngineRequest(PROMPT, 8, top_logprobs=0, scores_prompt=True, grammar=regex_grammar("", ""))
    (result,) = run_requests(engine, [request])
    assert (len(result.scored), result.generated, result.finish_reason) == (len(PROMPT) - 1, [], "stop")


def test_a_grammar_binds_only_after_its_token(engine, text):
    # The penalty makes the three biased tokens take turns.
    sampling, bias = Sampling(frequency_penalty=40), {2: 100, 600: 95, 601: 65}
    request = EngineRequest(
        PROMPT, 20, sampling, ENDS, logit_bias=bias, grammar=regex_grammar("7{2}", ""), grammar_after=601
    )
    (result,) = run_requests(engine, [request])
    assert (ids(result.generated)[:2], text(result)[-2:]) == ([600, 601], "77")
    assert (len(result.generated), result.finish_reason) == (4, "stop")


def test_added_tokens_are_addressed_by_id_and_special_ones_are_no_text(small_model, tmp_path):
    tokenizer = Tokenizer(ModelSource(str(small_model)), None, False)
    tokenizer.pretrained.add_tokens(["<tool_call>"])
    tokenizer.pretrained.save_pretrained(tmp_path)
    write_model(tmp_path, "llama", vocab_size=VOCAB_SIZE + 1)
    engine, tokenizer = make_engine(tmp_path), Tokenizer(ModelSource(str(tmp_path)), None, False)
    engine.grammars.learn(vocabulary_of(tokenizer, VOCAB_SIZE + 1))
    by_id = lark_grammar(f'start: <[{VOCAB_SIZE}]> %json {{"const": 7}} <[1]>', "")
    requests = [
        EngineRequest(PROMPT, 9, grammar=by_id),
        EngineRequest(PROMPT, 3, logit_bias={1: 100}, grammar=regex_grammar(".*", "")),
    ]
    called, free = run_requests(engine, requests)
    assert (ids(called.generated), called.finish_reason) == (
        [VOCAB_SIZE, *tokenizer.backend.encode("7").ids, 1],
        "stop",
    )
    assert 1 not in ids(free.generated)


@pytest.mark.parametrize("text", ["start: <[99999]>", r'start: "7" /\x04/'], ids=["compiling", "running"])
def test_a_failing_grammar_fails_its_request_alone(engine, text):
    """This vocabulary has no token for the byte 4."""
    failed, other = run_requests(
        engine, [EngineRequest(PROMPT, 9, grammar=lark_grammar(text, "")), EngineRequest(PROMPT, 9)]
    )
    assert failed.error.startswith("The grammar failed")
    assert (len(other.generated), other.error) == (9, None)


def test_a_matcher_that_is_built_anew_gives_the_same_masks(tokenizer):
    request = EngineRequest(PROMPT, 9, grammar=json_grammar({"type": "string", "maxLength": 900}, ""))
    vocabulary = grammar_tokenizer(vocabulary_of(tokenizer, VOCAB_SIZE))
    ours, plain = Grammar(vocabulary, request, ()), LLMatcher(vocabulary, request.grammar)
    first = ours._matcher
    for token in tokenizer.backend.encode('"' + "façade 🐟 " * 100).ids:
        ours.advance([token])
        assert plain.consume_token(token)
        assert ours.masks[0] == plain.compute_bitmask()[: VOCAB_SIZE // 8]
    assert ours._matcher is not first


def test_an_ambiguous_grammar_may_not_hold_up_the_others(engine):
    request = EngineRequest(PROMPT, 400, grammar=lark_grammar("start: x\nx: x x | /[a-z ]/", ""))
    assert run_requests(engine, [request])[0].error.startswith("The grammar failed")


def test_a_slow_grammar_holds_up_nobody_and_is_no_hang(engine, monkeypatch):
    may_end, compile = threading.Event(), open_grammars.Grammar
    monkeypatch.setattr(open_grammars, "Grammar", lambda *given: may_end.wait(60) and compile(*given))
    engine.submit(Submit(0, EngineRequest(PROMPT, 9, grammar=regex_grammar("7", ""))))
    engine.submit(Submit(1, EngineRequest(PROMPT, 2)))
    ended = []
    for _ in range(4):
        engine.launch()
        ended += [output.request_id for output in engine.collect() if output.finish_reason]
    assert (ended, engine.busy, engine.has_work) == ([1], True, False)
    may_end.set()
    while engine.busy:
        engine.launch()
        ended += [output.request_id for output in engine.collect() if output.finish_reason]
    assert ended == [1, 0]


@pytest.mark.parametrize(("size_bytes", "most"), [(0, 8), (GIB, 1)])
def test_only_so_many_requests_hold_a_matcher(engine, size_bytes, most):
    for index in range(20):
        engine.submit(Submit(index, EngineRequest(PROMPT, 2, grammar=with_note("start: /7+/", size_bytes))))
    held = set()
    while engine.busy:
        engine.launch()
        held.add(len(engine.grammars.compiled) + len(engine.grammars.compiling))
        engine.collect()
    assert max(held) == most
