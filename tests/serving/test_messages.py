"""/v1/messages through Anthropic's client, whose own types check every event."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.serving.test_responses import CITY, FLAGS, PARSERS, QUESTION, SOON_STOPPED, call, saying
from tests.support import SMALL_MODEL
from tests.support.servers import serving
from xpu_llm.serving.anthropic.protocol import MessagesRequest
from xpu_llm.serving.anthropic.translation import chat_request

ASKED = [{"role": "user", "content": QUESTION}]
WEATHER = {"name": "weather", "input_schema": CITY}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def server():
    with serving(SMALL_MODEL, *FLAGS, *PARSERS, "--api-key", "secret") as server:
        server.http.headers["x-api-key"] = "secret"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    with connected(server) as client:
        yield client


def connected(server):
    return anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0, timeout=300)


def answer(client, extensions=None, **fields):
    """The message, once it is seen that the stream adds up to the same."""

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    fields = {"model": "smol", "messages": ASKED, "max_tokens": 200} | fields
    fields["extra_body"] = {"temperature": 0} | (extensions or {})
    whole = Message.model_validate(client.messages.create(**fields).to_dict())
    with client.messages.stream(**fields) as stream:
        assert essence(stream.get_final_message()) == essence(whole)
    events = [
        EVENT.validate_python(event.to_dict()) for event in client.messages.create(**fields, stream=True)
    ]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * len(whole.content),
        "message_delta",
        "message_stop",
    ]
    return whole


def translated(**fields):
    return chat_request(MessagesRequest.model_validate({"messages": ASKED} | fields))


def test_it_answers_and_counts_as_chat_does(server, client):
    body = {"messages": [{"role": "system", "content": "Be brief."}, *ASKED], "temperature": 0}
    chat = server.http.post("/v1/chat/completions", json=body).json()
    message = answer(client, system="Be brief.", max_tokens=64000, metadata={"user_id": "a"})
    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    usage, total = message.usage, chat["usage"]["prompt_tokens"]
    assert usage.input_tokens == total - usage.cache_read_input_tokens < total
    counted = client.beta.messages.count_tokens(model="smol", system="Be brief.", messages=ASKED)
    assert counted.input_tokens == total


def test_reasons_to_stop(client):
    stopped = answer(client, stop_sequences=["never", "Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert "Paris" not in stopped.content[0].text
    assert answer(client, max_tokens=2).stop_reason == "max_tokens"
    full = answer(client, {"ignore_eos": True}, messages=[{"role": "user", "content": "word " * 985}])
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_prefill_is_continued(client):
    prefill = {"role": "assistant", "content": "The capital of France is"}
    assert answer(client, messages=[*ASKED, prefill], max_tokens=1).content[0].text == " Paris"
    empty = answer(client, messages=[*ASKED, prefill], stop_sequences=[" Paris"])
    assert [block.text for block in empty.content] == [""]
    assert not translated(messages=[*ASKED, {"role": "assistant", "content": ""}]).continue_final_message


def test_thinking_text_and_calls(client):
    said = saying("<think>Hm.</think>Wait.", call("weather", city="Rome"), call("weather"))
    message = answer(client, said, tools=[WEB_SEARCH, WEATHER], thinking={"type": "adaptive"})
    thought, text, first, second = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert (first.name, first.input, second.input) == ("weather", {"city": "Rome"}, {})
    assert first.id != second.id


def test_a_call_that_is_cut_off(client):
    said = saying(call("weather", city="Rome", note="word " * 50))
    message = answer(client, said, tools=[WEATHER], max_tokens=35)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"city": "Rome"})


@pytest.mark.parametrize(
    "choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}]
)
def test_a_forced_call_goes_round(client, choice):
    first = answer(client, tools=[WEATHER], tool_choice=choice)
    (made,) = first.content
    assert made.input["city"] in ("Paris", "Rome")
    result = {"type": "tool_result", "tool_use_id": made.id, "content": "Sunny"}
    history = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = answer(client, messages=history, tools=[WEATHER], tool_choice={"type": "none"}, max_tokens=4)
    assert second.content[0].type == "text"


def test_parse(client):
    class Verdict(BaseModel):
        is_large: bool

    fields = {"model": "smol", "messages": ASKED, "max_tokens": 100, "extra_body": {"temperature": 0}}
    assert isinstance(client.messages.parse(**fields, output_format=Verdict).parsed_output, Verdict)


def test_a_history_as_claude_code_sends_it():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        *({"type": "tool_use", "id": id, "name": "weather", "input": {"city": "Rome"}} for id in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Seen"), image]},
        text("Go on"),
        {"type": "tool_result", "tool_use_id": "b", "content": "Denied", "is_error": True},
    ]
    chat = translated(
        system=[text("x-anthropic-billing-header: cc_version=2.1; cch=fa690;"), text("Code."), text("Well.")],
        messages=[
            *ASKED,
            {"role": "assistant", "content": said},
            {"role": "user", "content": results},
            {"role": "system", "content": "Hurry."},
        ],
        tools=[WEATHER | {"cache_control": {"type": "ephemeral"}}, WEB_SEARCH],
        thinking={"type": "enabled", "budget_tokens": 31999},
        context_management={"edits": []},
        output_config={"effort": "high"},
    )
    assert [(message.role, message.content[:32]) for message in chat.messages] == [
        ("system", "Code.\n\nWell."),
        ("user", QUESTION),
        ("assistant", ""),
        ("tool", "Seen\n[Left out: an image or a fi"),
        ("tool", "Error: Denied"),
        ("user", "Go on\n\nHurry."),
    ]
    assert chat.messages[2].for_template()["reasoning_content"] == "Hm"
    assert [call.id for call in chat.messages[2].tool_calls] == ["a", "b"]
    assert [tool.name for tool in chat.offered_tools] == ["weather"]
    assert chat.chat_template_kwargs == {"enable_thinking": True}
    assert translated().chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [{"role": "user", "content": "word " * 2000}], "stream": True}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "text only"),
        ({"messages": [{"role": "user", "content": [{"type": {}}]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": []}]}, "no content"),
        ({"system": "\ud800"}, "surrogate"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"name": "weather"}]}, "input_schema"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "no tool"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
    ],
)
def test_refusals(server, fields, words):
    content, headers = json.dumps({"messages": ASKED} | fields), {"Content-Type": "application/json"}
    response = server.http.post("/v1/messages?beta=true", content=content, headers=headers)
    body = anthropic.types.ErrorResponse.model_validate(response.json())
    assert (response.status_code, body.error.type) == (400, "invalid_request_error")
    assert words in body.error.message


def test_a_wrong_key_or_model(client):
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(model="smol", messages=ASKED, max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="smol"):
        client.messages.count_tokens(model="other", messages=ASKED)


@pytest.mark.slow
def test_a_stream_that_fails(tiny):
    fields = {"messages": ASKED, "max_tokens": 400_000, "extra_body": {"ignore_eos": True}}
    with serving(*tiny, *SOON_STOPPED) as server, connected(server) as client:
        events = client.messages.create(model=str(tiny[0]), **fields, stream=True)
        assert next(events).type == "message_start"
        server.process.terminate()
        with pytest.raises(anthropic.APIStatusError, match="shutting down"):
            list(events)
