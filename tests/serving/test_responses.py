"""/v1/responses through OpenAI's client, whose own types check every event."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support import SMALL_MODEL
from tests.support.servers import serving
from xpu_llm.serving.responses.protocol import ResponsesRequest
from xpu_llm.serving.responses.tools import Toolbox
from xpu_llm.serving.responses.translation import chat_request

FLAGS = ("--load-in-low-bit", "sym_int4", "--served-model-name", "smol", "--max-model-len", 1024)
PARSERS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
# The template keeps a prompt inside the tiny model's vocabulary.
SOON_STOPPED = ("--shutdown-timeout", 0, "--chat-template", "{{ '<|im_start|>' }}")
QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
MAPS = {"type": "namespace", "name": "mcp__maps", "description": "Maps", "tools": [WEATHER]}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def server():
    with serving(SMALL_MODEL, *FLAGS, *PARSERS) as server:
        yield server
        assert "Traceback" not in server.log


def saying(*texts):
    return {"structured_outputs": {"choice": ["".join(texts)]}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def post(server, **fields):
    content = json.dumps({"input": QUESTION, "max_output_tokens": 1} | fields)  # which escapes surrogates
    return server.http.post("/v1/responses", content=content, headers={"Content-Type": "application/json"})


def checked_events(body):
    events = []
    for lines in filter(None, body.split("\n\n")):
        name, data = lines.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def answer(server, **fields):
    """The response, once it is seen that the stream adds up to the same."""

    def without_ids(output):
        return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in output]

    fields = {"temperature": 0, "max_output_tokens": 200} | fields
    whole = post(server, **fields)
    assert whole.status_code == 200, whole.text
    response = Response.model_validate_json(whole.content)
    events = checked_events(post(server, **fields, stream=True).text)
    for event in events:
        EVENT.validate_python(event)
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1]["type"] == f"response.{response.status}"
    output = events[-1]["response"]["output"]
    assert without_ids(output) == without_ids(whole.json()["output"])
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for item in output:
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert text == "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
    return response


def translated(**fields):
    request = ResponsesRequest.model_validate(fields)
    return chat_request(request, Toolbox(request))


def test_it_answers_as_chat_does(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = server.client.chat.completions.create(model="smol", messages=messages, temperature=0)
    response = answer(server, instructions="Be brief.", max_output_tokens=10**9, store=True, unknown=[1])
    assert (response.status, response.output_text) == ("completed", chat.choices[0].message.content)
    usage = response.usage
    assert (usage.input_tokens, usage.total_tokens) == (chat.usage.prompt_tokens, chat.usage.total_tokens)
    assert usage.input_tokens_details.cached_tokens > 0


def test_a_reply_that_is_cut_off_is_incomplete(server):
    for fields in ({"max_output_tokens": 3}, {"input": "word " * 985, "ignore_eos": True}):
        response = answer(server, **fields)
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == 1024


def test_thinking_text_and_every_kind_of_call(server):
    calls = call("weather", city="Rome"), call("patch", input='+"é"\n'), call("mcp__maps__weather")
    tools = [WEATHER, {"type": "web_search"}, PATCH, MAPS]
    response = answer(server, tools=tools, **saying("<think>Hm.</think>Wait.", *calls))
    thought, message, plain, custom, nested = response.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Wait.")
    assert (plain.name, plain.namespace, json.loads(plain.arguments)) == ("weather", None, {"city": "Rome"})
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", '+"é"\n')
    assert (nested.name, nested.namespace, nested.arguments) == ("weather", "mcp__maps", "{}")
    assert len({plain.call_id, custom.call_id, nested.call_id}) == 3
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10


def test_a_forced_call_goes_round(server):
    history = [{"role": "user", "content": "How is the weather in Rome?"}]
    fields = {"model": "smol", "tools": [PATCH, WEATHER], "temperature": 0, "max_output_tokens": 60}
    choice = {"type": "function", "name": "weather"}
    with server.client.responses.stream(input=history, tool_choice=choice, **fields) as stream:
        first = stream.get_final_response()
    (made,) = first.output
    assert json.loads(made.arguments)["city"] in ("Paris", "Rome")
    history += [made, {"type": "function_call_output", "call_id": made.call_id, "output": "Sunny"}]
    second = server.client.responses.create(input=history, **fields | {"max_output_tokens": 2})
    assert second.usage.input_tokens > first.usage.total_tokens


def test_parse(server):
    class Verdict(BaseModel):
        is_large: bool

    fields = {"model": "smol", "input": "Is Paris large?", "text_format": Verdict, "temperature": 0}
    parsed = server.client.responses.parse(**fields).output_parsed
    assert isinstance(parsed, Verdict)
    with server.client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == parsed


def test_a_history_as_codex_sends_it():
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    chat = translated(
        instructions="Code.",
        input=[
            message("developer", "Ask first."),
            message("user", "Context"),
            message("user", "Task"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "content": None},
            {"type": "web_search_call", "status": "completed"},
            {
                "role": "assistant",
                "content": [{"type": "output_text", "text": "Wait."}],
                "phase": "commentary",
            },
            {"type": "function_call", "call_id": "a", "name": "weather", "namespace": "mcp__maps"},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+x"},
            {"type": "function_call_output", "call_id": "a", "output": [image]},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
            message("assistant", "Ready."),
            message("developer", "Now read only."),
            message("user", "Go on"),
            {"type": "additional_tools", "role": "developer", "tools": [MAPS]},
        ],
        tools=[PATCH, {"type": "image_generation"}],
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        prompt_cache_key="session",
        text={"verbosity": "low"},
    )
    assert [(message.role, message.content[:30]) for message in chat.messages] == [
        ("system", "Code.\n\nAsk first."),
        ("user", "Context\n\nTask"),
        ("assistant", "Wait."),
        ("tool", "[Left out: an image or a file,"),
        ("tool", "Done"),
        ("assistant", "Ready."),
        ("user", "Now read only.\n\nGo on"),
    ]
    assert chat.messages[2].for_template()["reasoning_content"] == "Hm"
    called = [(call.id, call.function.name, call.function.arguments) for call in chat.messages[2].tool_calls]
    assert called == [("a", "mcp__maps__weather", ""), ("b", "patch", '{"input": "+x"}')]
    assert [tool.name for tool in chat.offered_tools] == ["patch", "mcp__maps__weather"]
    assert "start: /.+/" in chat.offered_tools[0].description
    assert chat.reasoning_effort == "low"
    assert "temperature" not in chat.model_fields_set


def test_allowed_tools():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    chat = translated(input="Go", tools=[WEATHER, PATCH], tool_choice=choice)
    assert ([tool.name for tool in chat.offered_tools], chat.tool_choice) == (["patch"], "required")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"conversation": {"id": "conv_1"}}, "conversation: this server stores nothing"),
        ({"background": True}, "background: this server stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "text only"),
        ({"input": [{"type": ["message"]}]}, "input.0"),
        ({"input": []}, "no message"),
        ({"input": "\ud800"}, "surrogate"),
        ({"input": "word " * 2000, "stream": True}, "maximum context length"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no function"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "other"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"seed": "x"}, "seed"),
    ],
)
def test_refusals(server, fields, words):
    response = post(server, **fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_surrogates_that_are_only_echoed(server):
    fields = {"metadata": {"\ud800": "\udc00"}, "tools": [WEATHER | {"description": "\ud800"}]}
    assert post(server, **fields, tool_choice="none").json()["metadata"] == fields["metadata"]
    events = checked_events(post(server, **fields, tool_choice="none", stream=True).text)
    assert events[-1]["type"] == "response.incomplete"


def test_codex_learns_of_a_full_context_from_the_stream(server):
    body = {"input": "word " * 2000, "stream": True}
    response = server.http.post("/v1/responses", json=body, headers={"originator": "codex_cli_rs"})
    last = checked_events(response.text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.slow
def test_a_stream_that_fails(tiny):
    body = {"input": QUESTION, "stream": True}
    with serving(*tiny, *SOON_STOPPED) as server:
        events = server.client.responses.create(**body, extra_body={"ignore_eos": True})
        with server.http.stream("POST", "/v1/responses", json=body | {"ignore_eos": True}) as raw:
            server.process.terminate()
            *_, error, failed = map(EVENT.validate_python, checked_events(raw.read().decode()))
        assert (error.type, failed.response.status) == ("error", "failed")
        with pytest.raises(openai.APIError, match="shutting down"):
            list(events)
