import pytest

from tests.parsing.replies import call, parse
from xpu_llm.frontend.parsing.parts import Content

F = '{"name": "f", "arguments": {"n": 1}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = call("f", '{"n": 1}'), call("g")


def tagged(text):
    return f"<tool_call>\n{text}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"\n{tagged(F)}\n\n{tagged(G)} ", CALL_F + CALL_G),
        (
            f"A\n{tagged(F)} b {tagged(G)}\nC",
            [Content("A\n"), *CALL_F, Content(" b "), *CALL_G, Content("\nC")],
        ),
        (tagged('{ "arguments": {"n":1}, "name": "f"}'), CALL_F),
        (tagged('{"name": "unknown"}'), call("unknown")),
        (tagged(r'{"name": "a\ud800"}'), call("a\N{REPLACEMENT CHARACTER}")),
        (tagged(f"{F}\n{G}"), CALL_F + CALL_G),
        (tagged(F[:-1]), CALL_F),
        (tagged(F + "}"), CALL_F),
        (f"<tool_call>{F}", CALL_F),
        (f"<tool_call>{F}\n</tool_c", CALL_F),
        (f"<tool_call>oops {tagged(F)}", [Content("<tool_call>oops "), *CALL_F]),
        (tagged(F + '{"x": 1}'), [*CALL_F, Content('{"x": 1}\n')]),
    ],
)
def test_hermes(text, parts):
    assert parse(text, "hermes") == parts


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('{"text": "</tool_call>}\\""}', '{"text": "</tool_call>}\\""}'),
        ('{"name": "g", "arguments": [[], {}]}', '{"name": "g", "arguments": [[], {}]}'),
        (r'"{\"n\": 1}"', '{"n": 1}'),
        ('""', "{}"),
        ("null", "{}"),
        ('"plain"', '"plain"'),
        ("{'a': [True, None,], 'b': 'it\\'s \"x\"',}", '{"a": [true, null], "b": "it\'s \\"x\\""}'),
        ('{"a": NaN, "b": -Infinity, "c": -1.50E+3}', '{"a": null, "b": null, "c": -1.50E+3}'),
        ('{"a": "x\ny \\d \\u12"}', r'{"a": "x\ny \\d \\u12"}'),
        (r'{"a": "\ud83d\ude42 \ud83d \u00e9"}', '{"a": "🙂 \N{REPLACEMENT CHARACTER} é"}'),
    ],
)
def test_arguments(written, read):
    assert parse(tagged(f'{{"name": "f", "arguments": {written}}}'), "hermes") == call("f", read)


def test_arguments_that_break_off_are_not_closed():
    parts = parse(tagged('{"name": "f", "arguments": {"text": "rm -r /a/"b"/c"}}'), "hermes")
    assert parts == [*call("f", '{"text": "rm -r /a/"'), Content('b"/c"}}\n</tool_call>')]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (F, CALL_F),
        (f"<|python_tag|>{F} ; {G};\n{F}\n{G}\n", (CALL_F + CALL_G) * 2),
        (f"[{F}, {G}]", CALL_F + CALL_G),
        ('{"type": "function", "parameters": {"n": 1}, "name": "f"}', CALL_F),
        ('{"name": "g"}', CALL_G),
        ('<|python_tag|>{"name": "unknown", "parameters": {}}', call("unknown")),
        (f"See {{x}}: {F}, then.", [Content("See {x}: "), *CALL_F, Content(", then.")]),
    ],
)
def test_llama(text, parts):
    assert parse(text, "llama3_json") == parts


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"[TOOL_CALLS] [{F}, {G}]", CALL_F + CALL_G),
        ('[TOOL_CALLS][{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]', CALL_F),
        (
            'Hi[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{} Bye',
            [Content("Hi"), *CALL_F, *CALL_G, Content(" Bye")],
        ),
        ('[TOOL_CALLS]f{"n": 1}[TOOL_CALLS]unknown {}', CALL_F + call("unknown")),
        ('[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}', CALL_F),
        ('[TOOL_CALLS]g[ARGS][TOOL_CALLS]f[ARGS]{"n": 1}', CALL_G + CALL_F),
        ('[TOOL_CALLS]f[ARGS]{"text": "[TOOL_CALLS]g{}"}', call("f", '{"text": "[TOOL_CALLS]g{}"}')),
        ('[TOOL_CALLS]f[ARGS]{"n": tr', call("f", '{"n": ')),
    ],
)
def test_mistral(text, parts):
    assert parse(text, "mistral") == parts


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " \n"),
        ("hermes", "a <tool_"),
        ("hermes", F),
        ("hermes", tagged('{"arguments": {"n": 1}}')),
        ("hermes", tagged('{"name": 3}')),
        ("hermes", tagged('{"name": ""}')),
        ("hermes", '<tool_call>\n{"name": "f'),
        ("llama3_json", '{"name": "Alice", "parameters": {"age":3}}'),
        ("llama3_json", '{"name": "f", "description": "adds", "parameters": {}}'),
        ("llama3_json", f'{{"example": [{F}]}}'),
        ("llama3_json", "if (a[0]) { b; } [1, 2]"),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("mistral", "[TOOL_CALLS] I cannot."),
        ("mistral", "[TOOL_CALLS][]"),
    ],
)
def test_what_is_no_call_is_content(name, text):
    assert parse(text, name) == [Content(text)]
