import pytest

from tests.parsing.replies import call, only_calls, parse
from xpu_llm.frontend.parsing.parts import Content
from xpu_llm.frontend.parsing.tools import Tool

STRING, NULL = {"type": "string"}, {"type": "null"}
BOTH = call("f", '{"text": "a", "n": 1}')


def tagged(body, name="f"):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "null", "null"),
        (STRING, "", ""),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, "\n  indented\n", "\n  indented\n"),
        (
            STRING,
            "a\n</parameter>\nb </function>\n</tool_call>",
            "a\n</parameter>\nb </function>\n</tool_call>",
        ),
        (STRING, "a</parameter>", "a</parameter>"),
        ({"type": "string", "pattern": "^1"}, "12", "12"),
        ({"type": "string", "pattern": "^1"}, '"12345"', "12345"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "float"}, "1.5", 1.5),
        ({"type": "number"}, "NaN", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, NULL]}, "nullable", "nullable"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["integer", "string"]}, "12", 12),
        ({"type": ["integer", "string"]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Name"}, "12", "12"),
        ({"$ref": "#/properties/value"}, "12", 12),
        ({"anyOf": 3, "type": [[]], "$ref": None}, "word", "word"),
        (True, "[1]", [1]),
    ],
)
def test_values_take_the_type_of_their_schema(schema, text, value):
    tool = Tool("f", "", {"properties": {"value": schema}, "$defs": {"Name": STRING}})
    parts = parse(tagged(f"<parameter=value>\n{text}\n</parameter>\n"), "qwen3_coder", [tool])
    assert repr(only_calls(parts)) == repr([("f", {"value": value})])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (
            f"A\n{tagged('')}\n{tagged('', 'other')} B",
            [Content("A\n"), *call("f"), *call("other"), Content(" B")],
        ),
        (tagged("<parameter=text>a</parameter><parameter=n>1</parameter>"), BOTH),
        (tagged("<parameter=text>\na\n<parameter=n>\n1\n"), BOTH),
        (tagged('{"text": "a", "n": 1}\n'), BOTH),
        ('<tool_call>\n{"name": "f", "arguments": {"text": "a", "n": 1}}\n</tool_call>', BOTH),
        ("<function=g>\n</function>\n</tool_call>", call("g")),
        ("<tool_call>\n<function=g>\n</tool_call>", call("g")),
        ("<tool_call><function=g></function><function=f></function></tool_call>", call("g") + call("f")),
    ],
)
def test_forms_and_slips(text, parts):
    assert parse(text, "qwen3_xml") == parts


@pytest.mark.parametrize(
    "text", ["<function=other></function>", "<tool_call>\n<function=f\n", "<tool_call> is"]
)
def test_what_is_no_call_is_content(text):
    assert parse(text, "qwen3_coder") == [Content(text)]
