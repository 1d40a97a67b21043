"""However a reply is cut into tokens and outputs, its stream adds up to the same whole reply."""

import asyncio
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.parsing.replies import FORMATS
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.choice import Choice
from xpu_llm.frontend.generation import Generation
from xpu_llm.frontend.parsing.registry import TOOL_FORMATS
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.structured_output.constraints import Constraint
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineOutput, EngineRequest, Token
from xpu_llm.serving.json_writing import json_pieces
from xpu_llm.serving.openai.rendering import ChatRenderer

TOOLS = [
    {"function": {"name": "f", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}}
]


@pytest.fixture(scope="module")
def tokenizer(small_model):
    return Tokenizer(ModelSource(str(small_model)), None, False)


@cache
def style(tokenizer, parser):
    return ChatStyle(tokenizer, parser, "qwen3")


def renderer(tokenizer, parser, request, outputs):
    """Of an engine that sends those outputs at once."""
    reading, receivers = style(tokenizer, parser).reading(request, Constraint(), ""), []
    choice = Choice(0, EngineRequest([1], 9999), request, tokenizer, reading)
    requests = SimpleNamespace(
        has_room_for=bool, add=lambda engine_request, to: receivers.append(to) or 0, abort=bool
    )
    generation = Generation(SimpleNamespace(requests=requests, refusal=None), [choice], 1)
    generation.start()
    for tokens in outputs:
        if not choice.finished:
            receivers[0](
                EngineOutput(0, [], list(map(Token, tokens)), 0, "stop" if tokens is outputs[-1] else None)
            )
    return ChatRenderer(SimpleNamespace(tokenizer=tokenizer, names=["m"]), request, generation)


def meaning(completion):
    (choice,) = completion.choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    return choice.message.content or "", getattr(choice.message, "reasoning", ""), calls, choice.finish_reason


@pytest.mark.parametrize("parser", FORMATS)
@given(
    data=st.data(),
    stop=st.lists(st.sampled_from(["END OF", "漢🙂", "l_c"]), max_size=1),
    several=st.booleans(),
)
def test_streamed_equals_whole(tokenizer, parser, data, stop, several):
    words = st.sampled_from(["a", " ", "\n", "END", " OF", "漢", "🙂", "<", '"', "<think>", "</think>"])
    text = st.lists(words, max_size=5).map("".join)
    calls = st.lists(text.map(lambda value: ("f", {"a": value})), min_size=1, max_size=2)
    thinking = st.just("") | text.map("<think>{}</think>".format)
    reply = data.draw(thinking) + "".join(
        data.draw(st.lists(text | calls.map(TOOL_FORMATS[parser].written_calls), max_size=3))
    )
    request = ChatRequest(
        messages=[{"role": "user", "content": ""}], tools=TOOLS, stop=stop, parallel_tool_calls=several
    )

    def encode(piece):
        return tokenizer.backend.encode(piece, add_special_tokens=False).ids

    cuts = sorted(data.draw(st.lists(st.integers(0, len(reply)), max_size=30)))
    tokens = [
        token
        for start, end in zip([0, *cuts], [*cuts, None], strict=True)
        for token in encode(reply[start:end])
    ]

    async def both():
        state = ChatCompletionStreamState()
        async for chunk in renderer(
            tokenizer, parser, request, [[token] for token in tokens] or [[]]
        ).chunks():
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
        whole = await renderer(tokenizer, parser, request, [encode(reply)]).whole()
        return state.current_completion_snapshot, ChatCompletion.model_validate_json(
            b"".join(json_pieces(whole, 99))
        )

    streamed, whole = map(meaning, asyncio.run(both()))
    assert streamed == whole
    assert several or len(whole[2]) <= 1
