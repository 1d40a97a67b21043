"""What reaches templates of each habit."""

import json
from functools import cache

import pytest

from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.protocol.conversation import Conversation
from xpu_llm.frontend.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Says if it rains."}}]
CALL = {
    "id": "call_0123456789abcdef",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Köln"}'},
}
HISTORY = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL, CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "yes"},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "still"},
    {"role": "user", "content": "So?"},
]
STRICT = """{% for m in messages %}
{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('Alternate') }}{% endif %}
<{{ m.role }}>{{ m.content }}{% endfor %}"""


def with_tools(call):
    each = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    return (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content + '' }}"
        + each
        + "{{ m.tool_call_id }}{% endfor %}"
    )


@pytest.fixture(scope="module")
def render(small_model):
    @cache
    def template(text):
        return ChatStyle(Tokenizer(ModelSource(str(small_model)), text, False), "hermes").template

    return lambda text, **fields: (
        template(text).text(Conversation(**{"messages": HISTORY, "tools": TOOLS} | fields)).text
    )


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.arguments | tojson }}",
        '{% for k, v in c.function.arguments | items %}{"{{ k }}": "{{ v }}"}{% endfor %}',
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
    ],
)
def test_null_content_beside_calls_and_arguments_as_the_template_expects(render, call):
    text = render(with_tools(call))
    assert '<assistant>{"city": "Köln"}{"city": "Köln"}<tool>yes' + CALL["id"] in text
    assert json.loads(text[: text.index("<user>")])[0]["function"]["description"] == "Says if it rains."


def test_ids_are_shortened_for_a_template_that_insists(render):
    insists = "{% if c.id | length != 9 %}{{ raise_exception('No') }}{% endif %}"
    text = render(with_tools(insists + "{{ c.function.arguments | tojson }}[{{ c.id }}]"))
    assert text.count(text.partition("}[")[2][:9]) == 4


def test_a_call_that_was_cut_off_is_still_rendered(render):
    cut = CALL | {"function": {"name": "weather", "arguments": '{"ci'}}
    history = [HISTORY[0], {"role": "assistant", "tool_calls": [cut]}]
    assert '{"ci' in render(with_tools("{{ c.function.arguments.values() | join }}"), messages=history)


def test_without_a_place_for_tools_they_join_the_system_message(render):
    text = render(None, messages=[{"role": "developer", "content": "Be brief."}, *HISTORY])
    system, _, reply, results, _ = (turn.partition("\n")[2] for turn in text.split("<|im_start|>")[1:])
    assert system.startswith("Be brief.\n\n")
    assert "Says if it rains." in system
    assert reply.count('{"name": "weather", "arguments": {"city": "Köln"}}') == 2
    assert results.index("yes") < results.index("still") < results.index("So?")


def test_without_a_system_role_they_open_the_first_turn(render):
    first = render(STRICT).split("<assistant>")[0]
    assert first.startswith("<user>")
    assert first.index("Says if it rains.") < first.index("Rain?")


def test_tool_choice_none_hides_them(render):
    assert "Says if it rains." not in render(None, tool_choice="none")


def test_variables_reach_the_template(render):
    text, question = "{{ enable_thinking }} {{ mood }}", {"messages": HISTORY[:1], "tools": []}
    assert (
        render(text, chat_template_kwargs={"mood": "calm"}, reasoning_effort="none", **question)
        == "False calm"
    )
    assert (
        render(text, chat_template_kwargs={"enable_thinking": True}, reasoning_effort="none", **question)
        == "True "
    )
