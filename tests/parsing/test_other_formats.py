"""Replies in the forms of gpt-oss, Muse Glimmer, Gemma 4, GLM, MiniMax, DeepSeek, LFM2 and Llama 4."""

import pytest

from tests.parsing.replies import call, only_calls, parse
from xpu_llm.frontend.parsing.parts import Content, Reasoning
from xpu_llm.frontend.parsing.registry import TOOL_FORMATS

ARGUMENTS = {"text": "7", "n": 7}
JSON = '{"text": "7", "n": 7}'
NEXT = "<|end|><|start|>assistant"
ATEM = (
    '<atem:function_calls>\n<atem:invoke name="f">\n<atem:parameter name="text">7</atem:parameter>\n'
    '<atem:parameter name="n">7</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
)


def deepseek(text):
    """With its own bars and blanks."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


CALLS = [
    ("openai", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}<|call|>"),
    ("openai", f" to=functions.f<|channel|>commentary json<|message|>{JSON}"),
    ("muse_glimmer", f" to=f<|message|>{ATEM}<|eot|>"),
    ("gemma4", '<|tool_call>call:f{text:<|"|>7<|"|>,n:7}<tool_call|>'),
    (
        "glm45",
        "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>7</arg_value>\n"
        "<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
    ),
    (
        "glm47",
        "<tool_call>f<arg_key>text</arg_key><arg_value>7</arg_value>"
        "<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
    ),
    ("minimax_m2", ATEM.replace("atem:function_calls", "minimax:tool_call").replace("atem:", "")),
    (
        "deepseek_v3",
        deepseek(f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{JSON}\n```")
        + deepseek("<|tool_call_end|><|tool_calls_end|>"),
    ),
    (
        "deepseek_v31",
        deepseek(
            f"<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{JSON}<|tool_call_end|><|tool_calls_end|>"
        ),
    ),
    ("lfm2", "<|tool_call_start|>[f(text='7', n=7)]<|tool_call_end|>"),
    ("llama4_pythonic", '[f(text="7", n=7)]'),
    ("llama4_json", f'<|python_start|>{{"name": "f", "parameters": {JSON}}}<|python_end|>'),
]


@pytest.mark.parametrize(("name", "text"), CALLS, ids=[name for name, _ in CALLS])
def test_a_call_is_read_with_its_types(name, text):
    assert only_calls(parse(text, name)) == [("f", ARGUMENTS)]


@pytest.mark.parametrize("name", ["glm45", "minimax_m2"])
def test_a_closing_tag_within_json_ends_no_value(name):
    tags = TOOL_FORMATS[name]
    arguments = {"edits": [{"old": f'a "b {tags.value.end}{tags.call.end} c'}], "n": 1}
    assert only_calls(parse(tags.written_calls([("f", arguments)]), name)) == [("f", arguments)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>final<|message|>b",
            [Reasoning("a"), Content("b")],
        ),
        ("<|channel|>final<|message|>Set to=functions.f<|return|>", [Content("Set to=functions.f")]),
        ("<|channel|>analysis<|message|>cut o", [Reasoning("cut o")]),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assis", [Reasoning("a")]),
        (
            f"<|channel|>analysis<|message|>a{NEXT}<|channel|>commentary<|message|>Looking.{NEXT}"
            "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>",
            [Reasoning("a"), Content("Looking."), *call("g")],
        ),
        ("<|channel|>analysis to=functions.g code<|message|>{}", call("g")),
        ("No header at all.", [Content("No header at all.")]),
    ],
)
def test_harmonys_channels_are_set_apart(text, parts):
    assert parse(text, "openai", reasoning="openai_gptoss") == parts


def test_harmony_needs_no_tools():
    text = f"<|channel|>analysis<|message|>a{NEXT}<|channel|>final<|message|>b"
    assert parse(text, reasoning="openai_gptoss") == [Reasoning("a"), Content("b")]


@pytest.mark.parametrize(
    ("rest", "parts"), [("user<|message|>b<|eot|>", [Content("b")]), (f"f<|message|>{ATEM}", call("f", JSON))]
)
def test_muse_thinks_in_a_message_to_itself(rest, parts):
    text = f" to=self<|message|>a<|eom|><|start|>assistant to={rest}"
    assert parse(text, "muse_glimmer", reasoning="muse_glimmer") == [Reasoning("a"), *parts]


def test_gemma_thinks_in_a_channel():
    text = "<|channel>thought\na\n<channel|>b<|tool_call>call:g{}<tool_call|>"
    assert parse(text, "gemma4", reasoning="gemma4") == [Reasoning("a"), Content("b"), *call("g")]


@pytest.mark.parametrize("text", ["[1, 2]", "[see below]", "[unknown(a=1)]", "[f](https://example.org)"])
def test_a_list_that_calls_no_tool_is_content(text):
    assert parse(text, "pythonic") == [Content(text)]
