"""Whatever a grammar admits, its format's parser reads as valid calls."""

import json
import random
from functools import partial

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from tests.parsing.replies import FORMATS, only_calls, parse
from xpu_llm.frontend.parsing.parts import Call
from xpu_llm.frontend.parsing.registry import TOOL_FORMATS
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.structured_output.schemas import bounded_schema

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
UNIT = {"type": "string", "enum": ["celsius", "a b\n", "5"]}
VALUES = {
    "text": {"type": "string"},
    "short": {"type": "string", "minLength": 2, "maxLength": 5},
    "optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "unit": {"$ref": "#/$defs/Unit"},
    "quoted": {"enum": ['"a"', "</parameter></function>", "", None]},
    "either": {"type": ["string", "integer"]},
    "count": {"type": "integer", "minimum": 3, "maximum": 9},
    "flag": {"type": "boolean"},
    "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
    "anything": {},
}
DEFINITIONS = {"$defs": {"Point": POINT, "Unit": UNIT}}
TOOLS = [
    Tool("all", "", {"type": "object", "properties": VALUES, "required": list(VALUES), **DEFINITIONS}),
    Tool("all_optional", "", {"type": "object", "properties": VALUES, **DEFINITIONS}),
    Tool("none"),
    Tool("empty", "", {"type": "object", "properties": {}}),
    Tool("root_ref", "", {"$ref": "#/$defs/Point", **DEFINITIONS}),
    Tool("tree", "", {"properties": {"child": {"$ref": "#"}}}),
    Tool("union", "", {"anyOf": [POINT, {"properties": {"y": UNIT}, "required": ["y"]}]}),
    Tool("map", "", {"type": "object", "additionalProperties": {"type": "integer"}}),
    Tool('o"d\\d [n]{a}>me/é🙂', "", {"properties": {"a>b": UNIT}, "required": ["a>b"]}),
]
MARKERS = sorted({marker for tool_format in TOOL_FORMATS.values() for marker in tool_format.markers})
PROVOKING = ["\n</parameter>\n", "</function>", "</tool_call>", "\n<parameter=flag>", "null", '"', "\n", " "]
VALUE_ENDS = [PROVOKING[0], "</arg_value>", "</atem:parameter>", '<|"|>']
MAX_TOKENS = 1500


class Vocabulary:
    def __init__(self, folder, added):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.add_special_tokens(added)
        self.token_of = {marker: self.tokenizer.token_to_id(marker) for marker in added}.get
        self.guide = LLTokenizer(self.tokenizer.to_str(), eos_token=self.tokenizer.token_to_id("<|im_end|>"))
        self.closers = [self.encode(text)[0] for text in ('"', "}", "]", ",")]

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def matcher(self, name, tools, several):
        self.sample = TOOL_FORMATS[name].written_calls([("f", {"a": "b"})])
        return self.compiled(TOOL_FORMATS[name].grammar(tools, several, self.token_of, bounded_schema))

    def admits(self, grammar, text):
        matcher = self.compiled(grammar)
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def compiled(self, grammar):
        matcher = LLMatcher(self.guide, '%llguidance {"no_forcing": true}\n' + grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def walk(self, matcher, rng):
        tokens = []
        while len(tokens) < MAX_TOKENS:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), matcher.get_error()
            if mask[self.guide.eos_token] and (rng.random() < 0.6 or mask.sum() == 1):
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            mask[self.guide.eos_token] = 0
            end = next((end for end in VALUE_ENDS if end in self.sample), PROVOKING[0])
            wished = rng.choice([self.encode(rng.choice(PROVOKING)), self.encode(end), []])
            step = wished[: matcher.validate_tokens(wished)]
            if not step:
                closers = [token for token in self.closers if mask[token] and rng.random() < 0.5]
                step = [int(rng.choice(closers or np.flatnonzero(mask.view(bool))))]
            assert matcher.consume_tokens(step)
            tokens += step
        raise AssertionError(f"No end: {self.tokenizer.decode(tokens)!r}")


@pytest.fixture(scope="module", params=[[], MARKERS], ids=["markers as text", "markers as tokens"])
def vocabulary(request, small_model):
    return Vocabulary(small_model, request.param)


def valid_calls(text, name, tools):
    calls = only_calls(parse(text, name, tools))
    for called, arguments in calls:
        jsonschema.validate(arguments, next(tool for tool in tools if tool.name == called).parameters)
    return calls


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("walks", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_a_named_tool_gets_one_valid_call(vocabulary, name, walks):
    rng = random.Random(0)
    for tool in TOOLS:
        matcher = vocabulary.matcher(name, [tool], several=False)
        for _ in range(walks):
            assert len(valid_calls(vocabulary.walk(matcher.deep_copy(), rng), name, [tool])) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_any_tools_get_one_or_more_valid_calls(vocabulary, name):
    rng = random.Random(1)
    matcher = vocabulary.matcher(name, TOOLS, several=True)
    counts = {len(valid_calls(vocabulary.walk(matcher.deep_copy(), rng), name, TOOLS)) for _ in range(12)}
    assert 0 < min(counts) < max(counts)


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_as_the_model_writes_it_is_admitted(vocabulary, name):
    arguments = {"text": 'a "b"\n<p>\n', "unit": "celsius", "count": 4, "points": [{"x": 1}]}
    if name == "gemma4":  # under a grammar, what is nested is JSON
        del arguments["points"]
    text = TOOL_FORMATS[name].written_calls([("all_optional", arguments), ("none", {})])
    if name == "mistral" and vocabulary.token_of("[ARGS]"):
        text = '[TOOL_CALLS]all_optional[ARGS]{"count": 4}[TOOL_CALLS]none[ARGS]{}'
    matcher = vocabulary.matcher(name, TOOLS, several=True)
    assert matcher.consume_tokens(vocabulary.encode(text)), matcher.get_error()
    assert matcher.is_accepting()


def written(vocabulary, name, tool, arguments):
    if name == "mistral" and vocabulary.token_of("[ARGS]"):
        return f"[TOOL_CALLS]{tool}[ARGS]{json.dumps(arguments)}"
    return TOOL_FORMATS[name].written_calls([(tool, arguments)])


@pytest.mark.parametrize("name", FORMATS)
def test_an_object_without_properties_takes_any_keys(vocabulary, name):
    tools = [Tool("any", "", {"type": "object"})]
    grammar = TOOL_FORMATS[name].grammar(tools, False, vocabulary.token_of, bounded_schema)
    text = written(vocabulary, name, "any", {"city": "Oslo", "days": [2]})
    assert vocabulary.admits(grammar, text)
    assert only_calls(parse(text, name, tools)) == [("any", {"city": "Oslo", "days": [2]})]


@pytest.mark.parametrize("name", FORMATS)
def test_beside_free_text_only_valid_calls_are_admitted(vocabulary, name):
    grammar = TOOL_FORMATS[name].free_grammar(TOOLS, vocabulary.token_of, bounded_schema, ())
    call = partial(written, vocabulary, name)
    for text in ("", "Plain <text> with [signs] and {braces}.", call("all_optional", {"count": 4})):
        assert vocabulary.admits(grammar, text), text
    for text in (call("all_optional", {"count": 44}), call("root_ref", {}), call("unknown", {})):
        for before in ("", " ", "\n", "Let me see.\n"):
            # What the parser takes for text may stay.
            has_call = any(isinstance(part, Call) for part in parse(before + text, name, TOOLS))
            assert not (has_call and vocabulary.admits(grammar, before + text)), before + text


KEYWORDS = ["type", "properties", "required", "anyOf", "$ref", "$defs", "enum", "const", "minLength", "a"]
nonsense = st.recursive(
    st.sampled_from([None, True, -1, 1.5, "a", "string", "null", "#", "#/$defs/a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(KEYWORDS), nonsense, max_size=3))
def test_a_bad_schema_is_left_for_llguidance_to_refuse(schema):
    qwen = TOOL_FORMATS["qwen3_coder"]
    for parameters in (schema, {"properties": {"a": schema}}):
        tools = [Tool("f", "", parameters)]
        assert qwen.grammar(tools, True, {}.get, bounded_schema)
        assert only_calls(parse(qwen.written_calls([("f", {"a": 1})]), "qwen3_coder", tools))
