"""What holds for every format."""

import json
import random
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts import fuzz_parsers
from tests.parsing.replies import FORMATS, TOOLS, call, only_calls, parse, parse_pieces, parser_for
from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Reasoning, merged
from xpu_llm.frontend.parsing.registry import TOOL_FORMATS
from xpu_llm.frontend.parsing.tools import Tool

every_format = pytest.mark.parametrize("name", FORMATS)
fragments = st.lists(st.sampled_from(fuzz_parsers.FRAGMENTS + fuzz_parsers.OTHER_FORMS), max_size=12)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4
)
arguments = st.fixed_dictionaries(
    {}, optional={"text": st.text(), "n": scalars, "list": st.lists(values, max_size=2)}
)


def test_merged_joins_text_and_not_calls():
    parts = [Reasoning("a"), Content("b"), Content("c"), Call("f"), Call("f"), Arguments("{"), Arguments("}")]
    assert merged(parts) == [Reasoning("a"), Content("bc"), Call("f"), *call("f")]


def test_without_formats_text_is_untouched():
    assert parser_for().push(" <think><tool_") == [Content(" <think><tool_")]


@every_format
@settings(max_examples=60)
@given(pieces=fragments, is_open=st.booleans())
def test_cuts_change_nothing(name, pieces, is_open):
    given = (name, fuzz_parsers.TOOLS, "qwen3", is_open)
    assert parse_pieces(pieces, *given) == parse("".join(pieces), *given)


@every_format
@settings(max_examples=40)
@given(calls=st.lists(st.tuples(st.just("f"), arguments), max_size=3))
def test_written_calls_are_read_back(name, calls):
    assert only_calls(parse(TOOL_FORMATS[name].written_calls(calls), name)) == calls


@every_format
def test_mutated_replies(name):
    rng = random.Random(1)
    for _ in range(300):
        fuzz_parsers.check(rng, name, Counter())


@every_format
def test_a_cut_off_call_has_a_beginning_of_its_arguments_and_no_content(name):
    whole = {"text": "a long line", "n": 12, "more": [True]}
    text = TOOL_FORMATS[name].written_calls([("f", whole)])
    for length in range(1, len(text)):
        match parse(text[:length], name):
            case [Call("f"), Arguments(begun)]:
                assert json.dumps(whole).startswith(begun.removesuffix("\\n"))  # the one before a tag
            case parts:
                assert parts == [Content(text[:length])]


@every_format
def test_a_long_argument_streams(name):
    text = TOOL_FORMATS[name].written_calls([("f", {"text": "first line\nsecond END"})])
    parts = parser_for(name).push(text[: text.index("END")])
    assert parts == call("f", '{"text": "first line\\nsecond ')


@pytest.mark.parametrize("text", ['{"city": "Par', '{"name": "Alice", "age', "[1, 2"])
def test_a_json_answer_streams(text):
    assert parser_for("llama3_json").push(text) == [Content(text)]


@every_format
def test_deep_nesting(name):
    nested = "[" * 5000 + "]" * 5000
    text = TOOL_FORMATS[name].written_calls([("f", {"n": 7})]).replace("7", nested)
    assert parse_pieces([text], name) == call("f", f'{{"n": {nested}}}')


@every_format
def test_time_is_linear(name):
    def seconds(count):
        filler = "x" * 500
        pieces = TOOL_FORMATS[name].written_calls([("f", {"text": "@", "n": ["@"]})]).split("@")
        pieces = [pieces[0], *[filler] * count, pieces[1], *[filler] * count, pieces[2], *[" " * 500] * count]
        start = time.process_time()
        parse_pieces(pieces, name)
        return time.process_time() - start

    assert seconds(4000) < 30 * max(seconds(400), 0.005)


@every_format
def test_instructions_show_the_tools_and_a_call_that_parses(name):
    instructions = TOOL_FORMATS[name].instructions([*TOOLS, Tool("h", "Héllo")])
    assert '{"name": "h", "description": "Héllo", "parameters": {}}' in instructions
    assert Call("FUNCTION_NAME") in parse(instructions, name, [Tool("FUNCTION_NAME")])
