"""Checking grammars, and keeping to them in a real server."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, HttpUrl

from tests.support import SMALL_MODEL
from tests.support.servers import serving
from xpu_llm.engine.grammar_trial import noted_bytes, parser_limits
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.structured_output.grammars import (
    MAX_GRAMMAR_BYTES,
    choice_grammar,
    json_grammar,
    lark_grammar,
    regex_grammar,
)
from xpu_llm.memory.reserves import GRAMMAR_BYTES


class Cat(BaseModel):
    kind: Literal["cat"]
    toys: list[str]


class Dog(BaseModel):
    kind: Literal["dog"]
    price: Decimal


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind", deprecated=True)
    born: date
    home: Path
    site: HttpUrl | None
    counts: dict[Literal["a", "b"], int]
    friends: list["Owner"]


def accepts(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=parser_limits())
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def chain(length, link):
    """Each definition is made of the next."""
    links = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "integer"}}}


def test_a_schema_from_pydantic():
    grammar = json_grammar(Owner.model_json_schema(), "schema")
    owner = {"pet": {"kind": "cat", "toys": ["ü"]}, "born": "2020-02-03", "home": "/", "site": None}
    owner |= {"counts": {"a": 1}, "friends": []}
    for layout in ({}, {"indent": 2}, {"separators": (",", ":")}):
        assert accepts(grammar, json.dumps(owner | {"friends": [owner]}, ensure_ascii=False, **layout))
    assert not accepts(grammar, json.dumps(owner | {"born": "yesterday"}, ensure_ascii=False))


def test_whitespace_is_bounded_whatever_the_schema_asks():
    grammar = json_grammar({"type": "object", "x-guidance": {"whitespace_pattern": " +"}}, "schema")
    assert accepts(grammar, '{ "a": [1, 2] }')
    for text in ('{"a":' + " " * 30 + "1}", '{\n\n"a":1}', "{} "):
        assert not accepts(grammar, text)


def test_any_json_is_an_object_of_the_usual_size():
    grammar = json_grammar({"type": "object"}, "schema")
    assert (accepts(grammar, '{"a":[{}]}'), accepts(grammar, "[]")) == (True, False)
    assert 0 < noted_bytes(grammar) <= GRAMMAR_BYTES


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"propertyNames": {"pattern": "^x"}}, {"xa": 1}, {"ax": 1}),
        ({"propertyNames": {"enum": ["a"]}, "additionalProperties": {"type": "null"}}, {"a": None}, {"a": 1}),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -(2**40), 2**63),
        ({"type": "string", "pattern": "^(?=.*[0-9])(?=.*[A-Z]).{3,}$"}, "aB1", "abC"),
        (
            {"properties": {"uniqueItems": {"const": {"not": 1}}}},
            {"uniqueItems": {"not": 1}},
            {"uniqueItems": {}},
        ),
        ({"properties": {f"p{n}": {"type": "string"} for n in range(600)}}, {"p599": ""}, {"p599": 1}),
    ],
    ids=["name pattern", "listed names", "64 bits", "lookaheads", "keywords as data", "600 properties"],
)
def test_a_schema_that_llguidance_alone_would_not_keep(schema, valid, invalid):
    grammar, is_valid = json_grammar(schema, "schema"), jsonschema.Draft202012Validator(schema).is_valid
    for value in (valid, invalid):
        assert accepts(grammar, json.dumps(value)) == is_valid(value) == (value is valid)


def test_choices_and_regexes_are_taken_as_they_are():
    choices = ["a", "ab", '"\\\n\x7f', "/* é😀", "", "<[1]>", *(f"item {number}" for number in range(5000))]
    grammar = choice_grammar(choices, "choice")
    assert all(accepts(grammar, choice) for choice in choices[:7])
    assert not accepts(grammar, "b")
    grammar = regex_grammar("^a/\\d\n(b|c)$", "regex")
    assert (accepts(grammar, "a/1\nc"), accepts(grammar, "a/\N{ARABIC-INDIC DIGIT ONE}\nc")) == (True, False)


@pytest.mark.parametrize(
    ("make", "given", "words"),
    [
        (json_grammar, {"type": "strin"}, "Invalid type"),
        (json_grammar, {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        (json_grammar, {"type": "string", "not": {"const": "a"}}, "unsupported keywords: not"),
        (json_grammar, {"type": "array", "uniqueItems": True}, "unsupported keywords: uniqueItems"),
        (json_grammar, {"items": {"propertyNames": {"maxLength": 2}}}, "unsupported keywords: propertyNames"),
        (json_grammar, {"type": "string", "pattern": "^(?!a)"}, "unsupported keywords: pattern"),
        (json_grammar, {"$ref": "#/nowhere"}, "nowhere"),
        (json_grammar, {"$ref": "#"}, "cannot be used"),
        (json_grammar, {"const": float("nan")}, "cannot be used"),
        (json_grammar, {"const": "\ud800"}, "surrogate"),
        (json_grammar, {"title": "x" * MAX_GRAMMAR_BYTES}, "too large"),
        (regex_grammar, "(", "unclosed group"),
        (regex_grammar, "a(?=b)", "look-around"),
        (regex_grammar, "a\\", "backslash"),
        (regex_grammar, r"[^\s\S]", "no text satisfies"),
        (choice_grammar, [], "empty"),
        (lark_grammar, "start: missing", "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(make, given, words):
    with pytest.raises(ApiError, match=words) as refusal:
        make(given, "field")
    assert (refusal.value.status, refusal.value.param) == (400, "field")
    assert len(str(refusal.value)) < 500


@pytest.mark.parametrize(
    ("make", "given"),
    [
        (json_grammar, chain(5000, lambda next: {"allOf": [next]})),
        (json_grammar, chain(60, lambda next: {"allOf": [next, next], "anyOf": [next, next]})),
        (json_grammar, {"type": "array", "items": {"const": 1}, "minItems": 10**9}),
        (json_grammar, {"enum": [f"{number:x}" * 3 for number in range(15_000)]}),
        (regex_grammar, "((a{1000}){1000}){1000}"),
        (regex_grammar, "(" * 50_000 + ")" * 50_000),
        (lark_grammar, "start: " + "(" * 50_000 + '"a"' + ")" * 50_000),
        (
            lark_grammar,
            "start: A0\n" + "".join(f'A{at}: "a" A{at + 1}?\n' for at in range(9000)) + 'A9000: "b"',
        ),
    ],
    ids=["references", "doubling", "items", "enum", "repeats", "groups", "brackets", "terminals"],
)
def test_a_hostile_one_neither_crashes_nor_stalls_this_process(make, given):
    with ThreadPoolExecutor(1) as pool:
        checking, before = pool.submit(make, given, "field"), time.process_time()
        refusal = checking.exception(60)
    assert refusal is None or refusal.status == 400
    assert time.process_time() - before < 0.5


@pytest.mark.parametrize("mode", ["--async-scheduling", pytest.param("-pp 2", marks=pytest.mark.slow)])
def test_structured_streams_outlive_their_engine(mode):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}}
    schema |= {"minItems": 40, "maxItems": 40}
    pattern = r"([a-z]{3}\d ){40}"
    flags = ["--load-in-low-bit", "sym_int4", "--max-model-len", 1024, *mode.split()]
    with serving(SMALL_MODEL, *flags) as server:

        def texts(kill):
            streams = [
                server.client.completions.create(
                    model=SMALL_MODEL, prompt="Data:", max_tokens=900, seed=1, stream=True,
                    logit_bias={"33": 2}, extra_body={"structured_outputs": constraint},
                )
                for constraint in ({"json": schema}, {"regex": pattern})
            ]  # fmt: skip
            starts = [next(stream).choices[0].text for stream in streams]
            if kill:
                server.ranks[-1].kill()
            return [
                start + "".join(chunk.choices[0].text for chunk in stream)
                for start, stream in zip(starts, streams, strict=True)
            ]

        numbers, words = texts(kill=False)
        jsonschema.validate(json.loads(numbers), schema)
        assert re.fullmatch(pattern, words)
        assert texts(kill=True) == [numbers, words]
        assert "with 2 open requests" in server.log
