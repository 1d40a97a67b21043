"""Ollama's own Python client, and bare requests as curl sends them, against real servers."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest

from tests.images.pictures import SMOL_VLM, disc, in_base64, noise, saved
from tests.pooling.shared import MINI_LM
from tests.support import SMALL_MODEL
from tests.support.servers import serving, wait_for

KEY = {"Authorization": "Bearer k"}
GREEDY = {"temperature": 0, "num_predict": 12}
QUESTION = "What is the capital of France?"
ASKING = [{"role": "user", "content": QUESTION}]
slow = pytest.mark.slow


def weather(city: str) -> str:
    """Says whether it rains.

    Args:
        city: The city
    """
    return f"It rains in {city}."


def asking_weather(city):
    return {"role": "user", "content": f"Weather in {city}?"}


def calling(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


# So small a model calls a tool only if it has seen that done.
EXAMPLES = [
    message
    for city in ("Oslo", "Rome")
    for message in (
        asking_weather(city),
        {"role": "assistant", "tool_calls": [calling("weather", city=city)]},
        {"role": "tool", "content": weather(city)},
        {"role": "assistant", "content": weather(city)},
    )
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    small = {"model": SMALL_MODEL, "served-model-name": "small", "load-in-low-bit": "sym_int8"}
    small |= {"max-model-len": 1024, "max-num-seqs": 2, "reasoning-parser": "qwen3"}
    listed = {"models": [small, {"model": MINI_LM, "served-model-name": "mini:l6"}]}
    (path := tmp_path_factory.mktemp("ollama") / "models.yaml").write_text(json.dumps(listed))
    with serving("--config", path, "--api-key", "k") as server:
        server.ollama = ollama.Client(server.url, headers=KEY, trust_env=False)
        yield server
        assert "Traceback" not in server.log


def curl(server, route, headers=KEY, **body):
    headers = {"Content-Type": "application/x-www-form-urlencoded"} | headers
    return server.http.post(route, content=json.dumps({"model": "small"} | body), headers=headers)


def openai_chat(server, **body):
    body = {"model": "small:latest", "temperature": 0, "max_tokens": 12} | body
    return server.http.post("/v1/chat/completions", json=body, headers=KEY).json()


def loaded(server):
    return {model.model: model for model in server.ollama.ps().models}


def test_a_chat_is_the_same_streamed_whole_and_in_openais_api(server):
    request = {"messages": ASKING, "options": GREEDY | {"num_ctx": 9, "num_gpu": 99, "n": 3}}
    request |= {"model": "small:latest", "logprobs": True, "top_logprobs": 2}
    *lines, last = server.ollama.chat(**request, stream=True)
    whole, expected = server.ollama.chat(**request), openai_chat(server, messages=ASKING)
    assert "Paris" in (text := expected["choices"][0]["message"]["content"])
    assert "".join(line.message.content for line in lines) == whole.message.content == text
    assert [score for line in lines for score in line.logprobs or ()] == whole.logprobs
    assert [len(score.top_logprobs) for score in whole.logprobs] == [2] * whole.eval_count
    assert not any(line.done for line in lines)
    for end in (last, whole):
        assert (end.model, end.done, end.done_reason) == ("small:latest", True, "stop")
        counts = expected["usage"]["prompt_tokens"], expected["usage"]["completion_tokens"]
        assert (end.prompt_eval_count, end.eval_count) == counts
        parts = end.load_duration, end.prompt_eval_duration, end.eval_duration
        assert min(parts) > 0
        assert sum(parts) <= end.total_duration


def test_the_options_that_apps_copy_from_ollamas_defaults_are_obeyed(server):
    usual = {"repeat_penalty": 1.5, "top_k": 40, "typical_p": 1, "tfs_z": 1, "mirostat": 0, "num_keep": 4}
    short, long = (
        server.ollama.generate(
            "small", " a b c d" * 4, raw=True, options=GREEDY | usual | {"repeat_last_n": n}
        )
        for n in (1, 64)
    )
    assert short.response.startswith(" a b c d")
    assert short.response != long.response


def test_generate_with_a_system_message_and_raw(server):
    messages = [{"role": "system", "content": "Be brief."}, *ASKING]
    reply = server.ollama.generate("small", QUESTION, system="Be brief.", options=GREEDY)
    assert reply.response == openai_chat(server, messages=messages)["choices"][0]["message"]["content"]
    options = {"temperature": 0}
    raw = server.ollama.generate("small", "1, 2, 3,", raw=True, options=options | {"stop": [" 11"]})
    assert (raw.response, raw.done_reason) == (" 4, 5, 6, 7, 8, 9, 10,", "stop")
    cut = server.ollama.generate("small", "1, 2, 3,", raw=True, options=options | {"num_predict": 2})
    assert (cut.response, cut.done_reason, cut.eval_count) == (" 4", "length", 2)


def test_a_last_assistant_message_is_continued(server):
    messages = [*ASKING, {"role": "Assistant", "content": "The capital of France is"}]
    assert server.ollama.chat("small", messages, options=GREEDY).message.content.startswith(" Paris")


def test_format_is_enforced(server):
    schema = {"properties": {"city": {"enum": ["Lima"]}}, "required": ["city"], "additionalProperties": False}
    reply = server.ollama.chat("small", ASKING, format=schema | {"type": "object"}, options={"seed": 1})
    assert json.loads(reply.message.content) == {"city": "Lima"}
    assert server.ollama.generate("small", QUESTION, format="json", options=GREEDY).response[0] == "{"


def test_thinking_is_apart_from_the_answer(server):
    messages = [*ASKING, {"role": "assistant", "content": "<think>The capital of France is"}]
    request = {"model": "small", "messages": messages, "think": True, "options": GREEDY}
    whole = server.ollama.chat(**request).message
    assert ("Paris" in whole.thinking, whole.content) == (True, "")
    lines = server.ollama.chat(**request, stream=True)
    assert "".join(line.message.thinking or "" for line in lines) == whole.thinking


def test_a_tool_is_called_and_its_result_goes_back(server):
    messages = [*EXAMPLES, asking_weather("Lima")]
    request = {"model": "small", "tools": [weather], "options": GREEDY | {"num_predict": 40}}
    whole = server.ollama.chat(messages=messages, **request)
    assert [call.model_dump() for call in whole.message.tool_calls] == [calling("weather", city="Lima")]
    lines = server.ollama.chat(messages=messages, **request, stream=True)
    assert [call for line in lines for call in line.message.tool_calls or ()] == whole.message.tool_calls
    result = {"role": "tool", "tool_name": "weather", "content": "It snows in Lima."}
    assert (
        "snows" in server.ollama.chat(messages=[*messages, whole.message, result], **request).message.content
    )

    request["options"]["num_predict"] = whole.eval_count - 9
    cut = server.ollama.chat(messages=messages, **request)
    assert (cut.message.tool_calls, cut.done_reason) == (None, "length")
    assert cut.message.content.startswith("weather(")


def test_results_without_ids_find_their_calls_by_name(server):
    def scores(*results):
        calls = {"role": "assistant", "tool_calls": [calling("clock"), calling("weather")]}
        messages = [*ASKING, calls, *({"role": "tool"} | result for result in results)]
        return server.ollama.chat(
            "small", messages, logprobs=True, options=GREEDY | {"num_predict": 1}
        ).logprobs

    noon, rain = {"content": "Noon"}, {"content": "Rain"}
    assert scores(rain | {"tool_name": "weather"}, noon | {"tool_name": "clock"}) == scores(noon, rain)
    assert scores(noon, rain) != scores(rain, noon)


def test_embeddings_equal_openais_and_long_inputs_are_cut(server):
    texts = ["A dog barks.", "Rain falls. " * 500]
    reply = server.ollama.embed("mini:l6", texts)
    body = {"model": "mini:l6", "input": texts, "truncate_prompt_tokens": -1}
    expected = server.http.post("/v1/embeddings", json=body, headers=KEY).json()
    assert reply.embeddings == [item["embedding"] for item in expected["data"]]
    assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
    assert server.ollama.embeddings("mini:l6", texts[0]).embedding == pytest.approx(
        reply.embeddings[0], abs=1e-6
    )
    (short,) = server.ollama.embed("mini:l6", texts[0], dimensions=8).embeddings
    assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        server.ollama.embed("mini:l6", texts, truncate=False)


def test_the_models_are_described_as_clients_read_them(server):
    assert [model.model for model in server.ollama.list().models] == ["small:latest", "mini:l6"]
    shown = server.ollama.show("small:latest")
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 1024
    assert shown.modelinfo["general.parameter_count"] == 134_515_008  # as transformers counts them
    assert (shown.details.parameter_size, shown.details.quantization_level) == ("134.5M", "sym_int8")
    assert server.ollama.show("mini:l6").capabilities == ["embedding"]
    version = server.http.get("/api/version", headers=KEY).json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # or VS Code refuses the server


def test_keep_alive_loads_keeps_and_unloads(server):
    assert server.ollama.embed("mini:l6", keep_alive="1h").embeddings == []
    running = loaded(server)["mini:l6"]
    assert timedelta(minutes=50) < running.expires_at - datetime.now(UTC) <= timedelta(hours=1)
    assert (running.size > server.ollama.list().models[1].size, running.size_vram) == (True, 0)
    assert server.ollama.chat("mini:l6", keep_alive=-1).done_reason == "load"
    assert loaded(server)["mini:l6"].expires_at.year > 2300
    assert server.ollama.generate("mini:l6", keep_alive=0).done_reason == "unload"
    assert "mini:l6" not in loaded(server)


@slow
def test_an_idle_time_of_zero_lasts_for_one_load(server):
    assert server.ollama.embed("mini:l6", "Hi", keep_alive=0).embeddings
    wait_for(lambda: "mini:l6" not in loaded(server))
    server.ollama.generate("mini:l6", keep_alive=0)
    server.http.post("/v1/embeddings", json={"model": "mini:l6", "input": "Hi"}, headers=KEY)
    assert loaded(server)["mini:l6"].expires_at.year > 2300


def test_curl_is_served_and_a_web_page_is_not(server):
    reply = curl(server, "/api/generate", prompt=QUESTION, options=GREEDY)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert "Paris" in "".join(json.loads(line)["response"] for line in reply.text.splitlines())
    for origin in ("https://page.example", "null"):
        refused = curl(server, "/api/generate", KEY | {"Origin": origin}, keep_alive=0)
        assert (refused.status_code, "application/json" in refused.json()["error"]) == (400, True)
    assert curl(server, "/v1/completions", prompt="Hi").status_code == 400
    assert curl(server, "/api/generate", {}, prompt="Hi").json()["error"].startswith("The API key")


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat", {"model": "other"}, 404, "'other' does not exist"),
        ("chat", {"model": ""}, 400, "model is required"),
        ("chat", {"model": "mini:l6", "messages": ASKING}, 400, "/api/embed"),
        ("chat", {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
        ("chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, 400, "images: this server reads text"),
        ("embed", {"input": "Hi"}, 400, "/api/chat"),
        ("embed", {"model": "mini:l6", "input": [1]}, 400, "input.0"),
        ("generate", {"prompt": "a " * 2000}, 400, "maximum context length"),
        ("generate", {"keep_alive": "soon"}, 400, "keep_alive"),
        ("generate", {"format": "yaml"}, 400, "format"),
        ("generate", {"think": "hard"}, 400, "think"),
        ("generate", {"options": {"top_k": "many"}}, 400, "options.top_k"),
        ("generate", {"options": {"temperature": -1}}, 400, "temperature"),
        ("generate", {"options": {"typical_p": 0.5}}, 400, "typical_p"),
        ("generate", {"options": {"repeat_last_n": -2}}, 400, "repeat_last_n"),
        ("generate", {"raw": True, "system": "Hi"}, 400, "raw"),
        *[("generate", {name: "1"}, 400, name) for name in ("suffix", "template", "context")],
        *[(route, {}, 403, "does not download") for route in ("pull", "push", "create", "copy", "delete")],
        ("other", {}, 404, "Not Found"),
    ],
)
def test_errors_have_ollamas_shape_and_name_the_cause(server, route, body, status, words):
    reply = curl(server, f"/api/{route}", **{"prompt": "Hi"} | body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert words in reply.json()["error"]


@slow
def test_a_stream_stays_alive_while_it_waits_and_ends_with_an_error_at_shutdown():
    flags = "--load-in-low-bit sym_int4 --max-model-len 1024 --shutdown-timeout 0"
    with serving(SMALL_MODEL, *flags.split()) as server:
        client = ollama.Client(server.url, trust_env=False)
        assert client.generate(SMALL_MODEL, keep_alive=0).done  # which has no effect here
        assert [model.model for model in client.ps().models] == [f"{SMALL_MODEL}:latest"]
        (engine := server.engine).suspend()
        try:
            lines = client.chat(SMALL_MODEL, ASKING, stream=True)
            assert [(line.message.content, line.done) for line in (next(lines), next(lines))] == [
                ("", False)
            ] * 2
            server.process.terminate()
            with pytest.raises(ollama.ResponseError, match="shutting down"):
                list(lines)
        finally:
            if engine.is_running():
                engine.kill()


@slow
def test_images_of_any_size_are_seen():
    flags = "--load-in-low-bit", "sym_int8", "--max-model-len", 1024, "--limit-mm-per-prompt", '{"image": 2}'
    with serving(SMOL_VLM, *flags, "--mm-processor-kwargs", '{"max_pixels": 262144}') as server:
        client, question = ollama.Client(server.url, trust_env=False), "What color is the circle?"
        assert "vision" in client.show(SMOL_VLM).capabilities
        reply = client.generate(SMOL_VLM, question, images=[saved(disc("red"))], options=GREEDY)
        assert "red" in reply.response.lower()

        photos = [saved(image, compress_level=0) for image in (disc("blue", (1600, 1200)), noise(1200, 900))]
        message = {"role": "user", "content": question, "images": photos}
        reply = client.chat(SMOL_VLM, [message], options=GREEDY)
        parts = [{"type": "image_url", "image_url": f"data:;base64,{in_base64(photo)}"} for photo in photos]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
        expected = openai_chat(server, model=SMOL_VLM, messages=messages)
        assert reply.message.content == expected["choices"][0]["message"]["content"]
        assert reply.prompt_eval_count == expected["usage"]["prompt_tokens"]
