"""A hybrid with experts and a vision tower, in a real server."""

import json

import pytest

from tests.support.checkpoints import edit_json
from tests.support.families import write_model
from tests.support.servers import serving
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.defaults import read_defaults

BODY = {
    "prompt": list(range(3, 103)),
    "max_tokens": 3000,
    "seed": 1,
    "ignore_eos": True,
    "return_token_ids": True,
}


@pytest.fixture(scope="module")
def hybrid(small_model, tmp_path_factory):
    write_model(
        folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe with vision", max_position_embeddings=4096
    )
    with serving(folder, "--tokenizer", small_model, "--load-in-low-bit", "sym_int4") as server:
        yield server


def test_a_stream_is_unchanged_by_a_restart_and_its_next_turn_is_cached(hybrid):
    expected = hybrid.http.post("/v1/completions", json=BODY).json()["choices"][0]["token_ids"]
    with hybrid.http.stream("POST", "/v1/completions", json=BODY | {"stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(events)
        hybrid.kill_engine()
        assert [token for event in (first, *events) for token in event["choices"][0]["token_ids"]] == expected
    turn = hybrid.http.post(
        "/v1/completions", json={"prompt": [*BODY["prompt"], *expected, 7], "max_tokens": 1}
    )
    assert turn.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 3088


def test_an_image_is_refused_clearly(hybrid):
    content = [
        {"type": "text", "text": "What is this?"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
    ]
    response = hybrid.http.post(
        "/v1/chat/completions", json={"messages": [{"role": "user", "content": content}]}
    )
    assert response.status_code == 400
    assert "text only, and no images" in response.json()["error"]["message"]


def test_end_tokens_may_stand_in_the_text_config_alone(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", text_config={"eos_token_id": [4, 9]})
    assert read_defaults(ModelSource(str(tmp_path))).end_tokens == {4, 9}
