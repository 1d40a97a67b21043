"""What the page asks of the server."""

import re

import pytest

from xpu_llm.cli.main import main

NO_KEY = {"Authorization": "none"}
QUESTION = {"name": "Qwen/Qwen3-0.6B", "card": "arc-b580", "format": "sym_int4", "context": 4096}


def test_the_files_are_open_and_the_data_is_not(server):
    page = server.http.get("/", headers=NO_KEY)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert f"open {server.url}/" in server.log
    for path in re.findall(r'(?:src|href)="([^#"]+)"', page.text):
        assert server.http.get(f"/{path}", headers=NO_KEY).status_code == 200
    assert server.http.get("/", headers={"Host": "other.example"}).status_code == 403
    for name in ("..%2Froutes.py", "..%2Fstatus", "%2E%2E", "none.js"):
        assert server.http.get(f"/page/static/{name}", headers=NO_KEY).status_code == 404
    for method, name in (("GET", "status"), ("GET", "choices"), ("POST", "markdown"), ("POST", "plan")):
        assert server.http.request(method, f"/page/{name}", headers=NO_KEY).status_code == 401


def test_the_status_follows_a_reply(server):
    server.http.post("/v1/completions", json={"prompt": "One", "max_tokens": 8, "ignore_eos": True})
    status = server.http.get("/page/status").json()
    (model,) = status["models"]
    assert 0 < status["measured_bytes"] <= status["planned_bytes"]
    assert (model["name"], model["state"], model["waiting"], model["restarts"]) == ("small", "loaded", 0, 0)
    assert model["first_token_seconds"] > 0


def test_the_plan_is_that_of_the_command(server, small_model, capsys):
    answer = server.http.post("/page/plan", json=QUESTION | {"name": "small", "is_served": True}).json()
    flags = "--device arc-b580 --load-in-low-bit sym_int4 --max-model-len 4096"
    assert main(["plan", str(small_model), *flags.split()]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert answer["verdict"].partition(" in sym_int4")[2] in printed
    assert set(answer["command"].partition(" --device")[2].split()) <= set(printed.split())
    assert f"--model {small_model} " in answer["command"]
    assert "<svg" in answer["step_chart"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "/tmp/config.json"}, "cannot plan"),
        ({"name": "someone/else"}, "cannot plan"),
        ({"name": "other", "is_served": True}, "does not exist"),
        ({"card": "/tmp/card.json"}, "no card"),
        ({"users": 10**9}, "users"),
        ({"context": 10**7}, "max-model-len"),
    ],
)
def test_only_what_the_server_knows_is_planned(server, change, words):
    assert words in server.http.post("/page/plan", json=QUESTION | change).json()["error"]["message"]


def test_too_much_markdown_is_refused(server):
    assert server.http.post("/page/markdown", json={"text": "a" * 16_001}).status_code == 400


def test_rendering_leaves_no_line_in_the_log(server):
    server.http.post("/page/markdown", json={"text": "a"})
    server.http.post("/page/markdown", json={"text": "a"}, headers={"X-Request-Id": "last"})
    server.wait_for_log("Request last")
    assert server.log.count("/page/markdown, 200") == 1


@pytest.mark.slow
def test_the_costliest_requests_stay_within_the_plan(server):
    table = "|a" * 2000 + "\n" + "|-" * 2000 + "\n" + "a\n" * 2000
    for text in ("*a* " * 4000, "- - - - - a\n" * 1300, "[" * 16_000, table):
        assert len(server.http.post("/page/markdown", json={"text": text}).text) < 1 << 20
        server.measure()
    for name in ("Qwen/Qwen3.5-122B-A10B", "openai/gpt-oss-120b"):
        assert "verdict" in server.http.post("/page/plan", json={"name": name, "card": "arc-b580"}).json()
        server.measure()
    assert server.peak_bytes <= server.http.get("/page/status").json()["planned_bytes"]
