"""Drafts under a grammar change no reply, and what it forces takes no step."""

import msgspec
import pytest

from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.speculation.forced import forced_token
from xpu_llm.frontend.structured_output.grammars import json_grammar, lark_grammar, regex_grammar
from xpu_llm.ipc.messages import EngineRequest, Vocabulary
from xpu_llm.spec.speculation import Speculation

STOP, TRIGGER = 256, 257
PIECES = [b"ab", b"ba", b"aba", b'":', b'",', b'{"', b"na", b"me", b"name", b"12", b"},", b"true"]
ITEM = {"type": "object", "properties": {"name": {"enum": ["ab", "abab"]}, "on": {"type": "boolean"}}}
ITEM |= {"required": ["name", "on"], "additionalProperties": False}
GRAMMARS = [
    json_grammar({"type": "array", "items": ITEM, "minItems": 4, "maxItems": 6}, "schema"),
    regex_grammar("(abab|baba|é€){9,14}!", "regex"),
    regex_grammar("[ab]{20,}", "regex"),
    lark_grammar('start: ("ab" <[290]> /[ab]/)~8', "grammar"),
    lark_grammar('start: (text "!")~6\ntext[stop="b"]: /[ab]*/', "grammar"),  # it cannot be taken back
    lark_grammar('start: (text "12")~6\ntext[lazy]: /[ab]*/ "bb"', "grammar"),
]


def with_vocabulary(engine, pieces):
    tokens = [bytes([byte]) for byte in range(256)] + [b"<stop>", b"<go>", *pieces]
    tokens += [f"<{token}>".encode() for token in range(len(tokens), 301)]
    special = [STOP, TRIGGER, *range(258 + len(pieces), 301)]
    engine.grammars.learn(Vocabulary(msgspec.msgpack.encode(tokens), special))
    return engine


def requests():
    common = {"stop_tokens": frozenset([STOP]), "top_logprobs": 1}
    for seed, grammar in enumerate(GRAMMARS * 2):
        sampling = Sampling(temperature=seed % 3, seed=seed)
        yield EngineRequest(
            [5, seed], 40 if seed % 4 else 200, sampling, grammar=grammar, min_tokens=25, **common
        )
    bias = {ord("a"): 1000.0, ord("b"): 999.0, TRIGGER: 996.5}
    for seed in range(4):
        sampling, late = (
            Sampling(temperature=1, seed=seed),
            {"grammar": GRAMMARS[1], "grammar_after": TRIGGER},
        )
        yield EngineRequest([6], 150, sampling, logit_bias=bias, **late, **common)


def outcomes(engine):
    results = run_requests(with_vocabulary(engine, PIECES), list(requests()))
    return [(result.generated, result.finish_reason, result.error) for result in results]


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("drafter", ["lookup", "itself"])
def test_tokens_and_scores_are_the_same(tmp_path, name, drafter):
    write_model(tmp_path, name)
    engine = make_engine(tmp_path, speculation=Speculation(), draft=tmp_path if drafter == "itself" else None)
    expected = outcomes(make_engine(tmp_path))
    assert {(reason, error) for _, reason, error in expected} == {("stop", None), ("length", None)}
    assert outcomes(engine) == expected
    assert 50 < engine.stats().counts.accepted_tokens < engine.stats().counts.drafted_tokens


@pytest.mark.parametrize(
    ("allowed", "forced"),
    [("n na name nam", "name"), ('" ": ":" ":-', '":'), ("t tr f", None), ("x", "x"), ("", None)],
)
def test_the_forced_token_is_the_longest_that_every_choice_leads_through(allowed, forced):
    texts = allowed.encode().split()
    found = forced_token(dict(enumerate(texts)))
    assert (found and texts[found[0]].decode()) == forced


def test_forced_tokens_take_no_step_of_their_own(tmp_path):
    write_model(tmp_path, "qwen3_5")
    engine = with_vocabulary(make_engine(tmp_path, speculation=Speculation(looks_up=False)), [])
    run_requests(engine, [EngineRequest([5], 1)])
    text, counts = "one: [0-9], and then: [0-9], the end", engine.stats().counts
    (result,) = run_requests(engine, [EngineRequest([5], 99, grammar=regex_grammar(text, "regex"))])
    assert bytes(ids(result.generated)).endswith(b", the end")
    # The first token, each digit, and the last token.
    assert len(result.generated) - (engine.stats().counts.accepted_tokens - counts.accepted_tokens) == 4
