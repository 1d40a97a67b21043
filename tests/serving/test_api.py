"""The OpenAI API, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PROSE

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat(server, **options):
    return server.client.chat.completions.create(
        **{"model": "smol", "messages": QUESTION, "temperature": 0} | options
    )


def complete(server, **options):
    return server.client.completions.create(**{"model": "smol", "prompt": PROSE, "temperature": 0} | options)


def text(server, **options):
    return complete(server, **options).choices[0].text


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == ["smol"]
    assert server.http.get("/health").status_code == 200
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]


def test_a_chat_is_answered_the_same_streamed_and_whole(server):
    whole = chat(server, logprobs=True, top_logprobs=2)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    *chunks, last = chat(
        server, logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0] for chunk in chunks]
    assert deltas[0].delta.role == "assistant"
    assert "".join(delta.delta.content for delta in deltas) == choice.message.content
    assert [entry for delta in deltas for entry in delta.logprobs.content] == choice.logprobs.content
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.completion_tokens == len(choice.logprobs.content)
    assert all(entry.top_logprobs[0].token == entry.token for entry in choice.logprobs.content)


def test_content_parts_nulls_and_unknown_fields(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}], "name": None}]
    extra = {
        "stop": None,
        "tools": None,
        "store": False,
        "best_of": 1,
        "logprobs": None,
        "logit_bias": {},
        "x": 1,
    }
    reply = chat(server, messages=parts, max_completion_tokens=3, extra_body=extra)
    assert reply.choices[0] == chat(server, max_tokens=3).choices[0]
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")


def test_ignore_eos(server):
    length = chat(server).usage.completion_tokens + 5
    assert chat(server, max_tokens=length, extra_body={"ignore_eos": True}).usage.completion_tokens == length


def test_token_ids_are_a_prompt_like_their_text(server):
    first = complete(server, extra_body={"return_token_ids": True})
    second = complete(server, prompt=first.choices[0].prompt_token_ids, echo=True)
    assert first.usage.completion_tokens == len(first.choices[0].token_ids) == 16
    assert second.choices[0].text == PROSE + first.choices[0].text
    assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.prompt_tokens - 1) // 16 * 16


def test_sampling_follows_the_seed(server):
    def sampled(**options):
        return text(server, temperature=1.2, **options)

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=-2)
    assert sampled() != sampled()
    assert sampled(extra_body={"top_k": 1}) == sampled(top_p=1e-6) == text(server)
    several = complete(server, temperature=1.2, seed=1, n=3)
    assert len({choice.text for choice in several.choices}) == 3
    assert several.usage.prompt_tokens == complete(server).usage.prompt_tokens


def test_concurrent_replies_equal_those_alone(server):
    def reply(seed):
        return text(server, prompt=PROSE[: 30 * seed + 5], temperature=0.8, seed=seed, max_tokens=24)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == list(map(reply, range(8)))


def test_no_part_of_a_stop_string_is_sent(server):
    options = {"prompt": "one, two, three,", "max_tokens": 12}
    free = text(server, **options)
    assert free.startswith(" four, five")
    stops = [f"unused {n}" for n in range(19)] + ["ur, fi"]
    chunks = [chunk.choices[0] for chunk in complete(server, stop=stops, stream=True, **options)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (" fo", "stop")
    assert complete(server, stop="ur, fi", **options).usage.completion_tokens == 3
    assert text(server, stop=free[-3:] + " never", **options) == free


def test_characters_that_span_tokens_arrive_whole(server):
    options = {"prompt": "漢字🙂" * 8, "max_tokens": 21}
    streamed = "".join(chunk.choices[0].text for chunk in complete(server, stream=True, **options))
    assert streamed == text(server, **options)
    assert "漢" in streamed
    assert "\ufffd" not in streamed


@pytest.mark.parametrize("stream", [False, True])
def test_scoring_prompts(server, stream):
    reply = complete(
        server, prompt=[[1, 2, 3], [4, 5], [6]], max_tokens=0, echo=True, logprobs=1, stream=stream
    )
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [(choice.index, len(choice.logprobs.tokens)) for choice in choices] == [(0, 3), (1, 2), (2, 1)]
    for choice in choices:
        first, *rest = choice.logprobs.token_logprobs
        assert first is None
        assert all(value < 0 for value in rest)


def test_echoed_scores_equal_those_of_generating(server):
    generated = complete(server, max_tokens=6, logprobs=2, echo=True).choices[0]
    scored = complete(server, prompt=generated.text, max_tokens=0, logprobs=2, echo=True).choices[0]
    assert scored.logprobs == generated.logprobs
    for token, offset in zip(scored.logprobs.tokens, scored.logprobs.text_offset, strict=True):
        assert scored.text.startswith(token, offset)


def test_a_stream_holds_only_data_lines_for_any_way_of_splitting_them(server):
    prompt = "a\u2028b\x85c"
    body = server.http.post("/v1/completions", json={"prompt": prompt, "echo": True, "stream": True}).text
    *events, done = (line.removeprefix("data: ") for line in body.splitlines() if line)
    assert done == "[DONE]"
    assert "".join(json.loads(event)["choices"][0]["text"] for event in events).startswith(prompt)


def test_logit_bias_and_min_tokens(server):
    def create(**more):
        body = {"prompt": "Once", "max_tokens": 8, "temperature": 0, "return_token_ids": True} | more
        return server.http.post("/v1/completions", json=body).json()["choices"][0]

    usual, end = create()["token_ids"], 2
    assert create(logit_bias={"77": 100})["token_ids"] == [77] * 8
    assert usual[0] not in create(logit_bias={usual[0]: -100})["token_ids"]
    assert create(logit_bias={end: 100})["token_ids"] == [end]
    assert create(logit_bias={end: 100}, min_tokens=3)["token_ids"] == [*usual[:3], end]
    assert create(logit_bias={"77": 100}, stop="]", min_tokens=3)["text"] == "]]]"


def test_twenty_stop_strings(server):
    request = {"model": "smol", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 20}
    stops = [*(f"<{number}>" for number in range(19)), ", 7"]
    assert server.client.completions.create(**request, stop=stops).choices[0].text == " 5, 6"


def test_a_last_message_is_continued(server):
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    body = {"messages": messages, "continue_final_message": True, "temperature": 0, "max_tokens": 2}
    assert (
        server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == " 5"
    )
