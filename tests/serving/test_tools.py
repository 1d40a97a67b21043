"""Tool calls, thinking and structured output in the openai client. A `choice` of one dictates a reply."""

import asyncio
import json
from typing import Literal

import openai
import pytest
import tokenizers
from pydantic import BaseModel, Field

from tests.support import SMALL_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]
    days: int = Field(ge=1, le=7)


class Light(BaseModel):
    on: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Light)]
QUESTION = {
    "model": "",
    "messages": [{"role": "user", "content": "Will it rain in Oslo?"}],
    "max_tokens": 200,
}
OSLO = '<tool_call>\n{"name": "Weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
LIGHT = '<tool_call>\n{"name": "Light", "arguments": {"on": true}}\n</tool_call>'


@pytest.fixture(scope="module")
def agent():
    flags = (
        "--load-in-low-bit sym_int4 --max-model-len 1024 --enable-auto-tool-choice --reasoning-parser qwen3"
    )
    with serving(SMALL_MODEL, *flags.split()) as server:
        yield server
        assert "Traceback" not in server.log


def dictated(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def test_thinking_text_and_two_calls_streamed_and_not(agent):
    request = (
        QUESTION | {"tools": TOOLS} | dictated(f"<think>\nAsk.\n</think>\n\nOne moment.\n{OSLO}\n{LIGHT}")
    )
    with agent.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, agent.client.chat.completions.create(**request).choices):
        assert calls(choice) == [("Weather", {"city": "Oslo", "days": 2}), ("Light", {"on": True})]
        assert (choice.message.content, choice.finish_reason) == ("One moment.\n", "tool_calls")
        assert choice.message.reasoning == choice.message.reasoning_content == "Ask."
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_one_call_only_and_its_result_goes_back(agent):
    create = agent.client.chat.completions.create
    first = create(**QUESTION, tools=TOOLS, parallel_tool_calls=False, **dictated(OSLO + LIGHT))
    (call,) = (message := first.choices[0].message).tool_calls
    assert message.content is None
    history = [*QUESTION["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = create(model="", messages=history, tools=TOOLS, max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_without_tools_markup_is_text(agent):
    for more in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        (choice,) = agent.client.chat.completions.create(**QUESTION, **more, **dictated(OSLO)).choices
        assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
            OSLO,
            None,
            "stop",
        )


@pytest.mark.parametrize("forced", ["required", {"type": "function", "function": {"name": "Light"}}])
def test_a_forced_call_is_valid_even_without_a_parser_flag(server, forced):
    request = QUESTION | {"tools": TOOLS, "tool_choice": forced, "parallel_tool_calls": False}
    for choice in server.client.chat.completions.parse(**request, temperature=1, n=4, seed=1).choices:
        (call,) = choice.message.tool_calls
        assert isinstance(call.function.parsed_arguments, Weather | Light if forced == "required" else Light)
        assert choice.message.content is None


def test_a_schema_at_temperature_1_ends_and_parses_with_the_async_client(server):
    async def parse():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await client.chat.completions.parse(
                **QUESTION, response_format=Weather, temperature=1, n=8, seed=2
            )

    for choice in asyncio.run(parse()).choices:
        assert (type(choice.message.parsed), choice.finish_reason) == (Weather, "stop")


def test_a_format_beside_tools_allows_both(agent):
    tokens = agent.http.post("/tokenize", json={"prompt": "<"}).json()["tokens"]
    request = QUESTION | {
        "tools": TOOLS[:1],
        "response_format": Light,
        "parallel_tool_calls": False,
        "seed": 3,
    }
    answer, call = (
        agent.client.chat.completions.parse(**request, logit_bias={tokens[0]: bias}).choices[0].message
        for bias in (-100, 100)
    )
    assert isinstance(answer.parsed, Light)
    assert isinstance(call.tool_calls[0].function.parsed_arguments, Weather)


def test_markers_that_are_special_tokens_and_a_prompt_that_opens_the_thinking(small_model, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(small_model / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[THINK]", "[/THINK]"])
    write_checkpoint(tmp_path, "qwen2", vocab_size=49216, max_position_embeddings=1024)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}'
    )
    template = "{{ messages[-1].content }}[THINK]"
    flags = "--tool-call-parser", "mistral", "--reasoning-parser", "mistral", "--chat-template", template
    with serving(tmp_path, *flags) as server:
        request = QUESTION | {
            "tools": TOOLS,
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "seed": 1,
        }
        bias = {tokenizer.token_to_id("[/THINK]"): 6}  # so that it thinks for a while, and not for ever
        (choice,) = server.client.chat.completions.parse(**request, logit_bias=bias, temperature=1).choices
    assert choice.message.reasoning
    assert choice.message.content is None
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Weather | Light)
