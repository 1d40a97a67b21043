import json
import re

import openai
import pytest

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}

CASES = [
    (COMPLETIONS, {}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "empty"),
    (COMPLETIONS, {"prompt": []}, "empty"),
    (COMPLETIONS, {"prompt": [[1], []]}, "empty"),
    (COMPLETIONS, {"prompt": 5}, "token ids"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "token ids"),
    (COMPLETIONS, {"prompt": [1.5]}, "token ids"),
    (COMPLETIONS, {"prompt": [49152]}, "vocabulary"),
    (COMPLETIONS, {"prompt": [-1]}, "vocabulary"),
    (COMPLETIONS, {"prompt": [1 << 70]}, "vocabulary"),
    (COMPLETIONS, {"prompt": "\ud83d"}, "surrogate"),
    (COMPLETIONS, {"prompt": [5] * 1100}, "maximum context length is 1024.*1100"),
    (COMPLETIONS, {"prompt": [5] * 1024}, "maximum context length is 1024.*none to reply"),
    (COMPLETIONS, {"prompt": "word " * 500_000}, "maximum context length is 1024"),
    (COMPLETIONS, {"prompt": "word " * 2_000_000}, "maximum context length"),
    (COMPLETIONS, {"prompt": ["a"] * 200, "n": 2}, "at most 256"),
    *(
        (COMPLETIONS, {"prompt": "a", name: value}, name)
        for name, value in [
            ("max_tokens", -1),
            ("max_tokens", "many"),
            ("max_tokens", True),
            ("temperature", -0.1),
            ("temperature", float("nan")),
            ("top_p", 1.5),
            ("top_k", -2),
            ("top_k", 1 << 70),
            ("seed", 1 << 70),
            ("logprobs", 21),
            ("n", 0),
            ("stop", [1]),
            ("stream_options", 3),
            ("logit_bias", {"5": 101}),
            ("logit_bias", {"five": 1}),
            ("logit_bias", {"49152": 1}),
            ("logit_bias", dict.fromkeys(range(1025), 1)),
            ("min_tokens", 17),
            ("suffix", "b"),
            ("tools", [{"type": "function"}]),
            ("structured_outputs", {"regex": "a", "choice": ["a"]}),
            ("best_of", 4),
            ("bad_words", ["a"]),
            ("allowed_token_ids", [5]),
            ("prompt_logprobs", 0),
            ("truncate_prompt_tokens", 1),
            ("use_beam_search", True),
            ("mirostat", 2),
            ("dry_multiplier", 0.8),
            ("typical_p", 0.5),
            ("system", "Be brief."),
            ("images", ["AAAA"]),
            ("cache_salt", ""),
        ]
    ),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["Hello"]}, "messages.0"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hello"}]}, "role"),
    (CHAT, {"messages": [{"role": "user"}]}, "needs content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only"),
    (CHAT, {"messages": [{"role": "user", "content": "word " * 1100}]}, "maximum context length"),
    (CHAT, {"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "text only"),
    (CHAT, {"messages": HELLO, "modalities": ["text", "audio"]}, "does not support modalities"),
    (CHAT, {"messages": HELLO, "web_search_options": {}}, "does not support web_search_options"),
    (CHAT, {"messages": HELLO, "options": {"mirostat": 1}}, "does not support mirostat"),
    (CHAT, {"messages": HELLO, "max_tokens": 2, "n_predict": 3}, "n_predict contradicts max_tokens"),
    (CHAT, {"messages": HELLO, "grammar": "no rule"}, "neither Lark .* nor GBNF"),
    (CHAT, {"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "function"}]}, "tools.0.function"),
    (CHAT, {"messages": HELLO, "tools": [TOOL] * 513}, "at most 512"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, "asks for a tool"),
    (CHAT, {"messages": HELLO, "tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "asks for 'g'"),
    (CHAT, {"messages": HELLO, "functions": [{"name": "f"}]}, "does not support functions"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"messages": HELLO, "guided_json": {"type": "colour"}}, "JSON schema"),
    (CHAT, {"messages": HELLO, "guided_regex": "("}, "regex"),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set"),
    (CHAT, b'{"messages": "\\\\", "x": ' + b"[" * 128 + b"]" * 128 + b"}", "more than 128 levels"),
    (CHAT, b'{"messages": ', "not valid JSON"),
    (CHAT, b"[1]", "JSON object"),
    (CHAT, b"", "JSON object"),
    (CHAT, b"\xff\xff{", "body"),
    (CHAT, b"[" * 100_000, "body"),
]


def post(server, route, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return server.http.post(route, content=content, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(
    ("route", "body", "cause"), CASES, ids=[f"{n} {case[2]}" for n, case in enumerate(CASES)]
)
def test_a_bad_request_gets_a_400_that_names_the_cause(server, route, body, cause):
    response = post(server, route, body)
    assert response.status_code == 400
    error = response.json()["error"]
    assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    assert re.search(cause, error["message"]), error


def test_bad_requests_disturb_no_stream(server):
    request = {
        "model": "smol",
        "prompt": "Once",
        "max_tokens": 200,
        "seed": 3,
        "extra_body": {"ignore_eos": True},
    }
    stream = server.client.completions.create(stream=True, **request)
    for route, body, _ in CASES:
        post(server, route, body)
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.client.completions.create(**request).choices[0].text


def test_the_context_can_be_filled_to_its_last_token(server):
    assert post(server, COMPLETIONS, {"prompt": [5] * 1020}).json()["usage"]["total_tokens"] == 1024
    assert post(server, COMPLETIONS, {"prompt": [5] * 1024, "max_tokens": 0}).status_code == 200


def test_the_log_gives_a_refusals_reason(server):
    server.http.post(COMPLETIONS, json={"prompt": "a", "top_p": 7}, headers={"X-Request-Id": "why"})
    server.wait_for_log("Request why:")
    assert re.search(r"Request why: .* 400 .*top_p: Input should be less", server.log)


def test_unknown_models_and_routes_are_404(server):
    with pytest.raises(openai.NotFoundError, match="smol"):
        server.client.completions.create(model="other", prompt="a")
    assert "/v1/nothing" in server.http.get("/v1/nothing").json()["error"]["message"]
