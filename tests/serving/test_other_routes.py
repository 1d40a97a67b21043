"""Tokenizing, metrics and guards."""

import re
import signal
import socket
from importlib.metadata import version
from types import SimpleNamespace

import httpx
import pytest
import transformers
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import PROSE, REPOSITORY
from tests.support.plans import parse
from tests.support.servers import ENDLESS, serving, wait_for
from xpu_llm.serving.http.guards import host_names

HELLO = [{"role": "user", "content": "Hello"}]


def figures(server):
    samples = (
        s
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for s in family.samples
    )
    return {
        " ".join(filter(None, (s.name, s.labels.get("finished_reason"), s.labels.get("place")))): s.value
        for s in samples
    }


def test_tokenizing_equals_transformers(server, small_model):
    theirs = transformers.AutoTokenizer.from_pretrained(small_model)
    text = PROSE * 200  # far beyond the context
    reply = server.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    tokens = theirs.encode(text)
    assert reply == {
        "count": len(tokens),
        "max_model_len": 1024,
        "tokens": tokens,
        "token_strs": theirs.tokenize(text),
    }
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    chat = theirs.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert server.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == chat
    assert server.http.post("/tokenize", json={}).status_code == 400
    assert server.http.post("/detokenize", json={"tokens": [1 << 40]}).status_code == 400
    assert server.http.get("/version").json() == {"version": version("xpu-llm")}


def test_metrics_follow_requests_and_restarts(tiny):
    with serving(*tiny) as server:
        for _ in range(2):
            server.http.post(
                "/v1/completions", json={"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True}
            )
        seen = figures(server)
        for name, value in {
            "prompt_tokens_total": 80,
            "generation_tokens_total": 10,
            "prefix_cache_hits_total": 32,
            "request_success_total length": 2,
            "time_to_first_token_seconds_count": 2,
            "inter_token_latency_seconds_count": 8,
            "request_prompt_tokens_sum": 80,
            "num_requests_running": 0,
        }.items():
            assert seen[f"vllm:{name}"] == value, name
        assert 0 < seen["vllm:request_queue_time_seconds_sum"] < seen["vllm:e2e_request_latency_seconds_sum"]
        measured = seen["xpu_llm:measured_memory_bytes host"]
        assert abs(measured / server.measure() - 1) < 0.05
        assert measured < seen["xpu_llm:planned_memory_bytes host"]

        def shows(**wanted):
            wait_for(
                lambda: (
                    wanted.items()
                    <= {k.partition(":")[2].replace(" ", "_"): v for k, v in figures(server).items()}.items()
                ),
                60,
            )

        with server.connect(ENDLESS), server.connect(ENDLESS):
            shows(num_requests_running=1, num_requests_waiting=1)
            assert figures(server)["vllm:kv_cache_usage_perc"] > 0
            server.engine.send_signal(signal.SIGKILL)
            shows(engine_restarts_total=1, num_requests_running=1)
        shows(request_success_total_abort=2, num_requests_waiting=0, kv_cache_usage_perc=0)


def test_the_key_guards_all_but_probes_and_only_named_origins_get_in(tiny):
    page = {"Origin": "http://localhost:3000"}
    allowed = (
        "--allowed-origins",
        '["http://localhost:3000/"]',
        "--allowed-hosts",
        "LLM.example,*.home.example",
    )
    with serving(*tiny, "--api-key", "k", *allowed) as server:
        get, post = server.http.get, server.http.post
        hosts = "llm.example", "a.home.example:80", "other.example"
        assert [get("/live", headers={"Host": host}).status_code for host in hosts] == [200, 200, 403]
        routes = get("/openapi.json", headers={"x-api-key": "k"}).json()["paths"]
        unguarded = {
            path for path, methods in routes.items() if server.http.request(*methods, path).status_code != 401
        }
        assert unguarded == {"/health", "/live", "/metrics"}
        assert get("/openapi.json", headers={"x-api-key": "K"}).status_code == 401

        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert server.http.options("/v1/completions", headers=page | asking).status_code == 200
        body, key = (
            {"prompt": [1, 2], "max_tokens": 1, "stream": True},
            {"Authorization": "Bearer k"},
        )
        assert (
            post("/v1/completions", json=body, headers=key | page).headers["access-control-allow-origin"]
            == page["Origin"]
        )
        other = post("/v1/completions", json=body, headers=key | {"Origin": "http://localhost:3001"})
        assert "access-control-allow-origin" not in other.headers


def test_prompts_are_not_logged(server):
    body = {"prompt": "a secret", "max_tokens": 1, "echo": True}
    server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "quiet one"})
    server.wait_for_log("quiet one")
    assert "secret" not in server.log


def test_no_origin_gets_in_by_default(server):
    assert (
        "access-control-allow-origin"
        not in server.http.get("/v1/models", headers={"Origin": "http://localhost"}).headers
    )


@pytest.mark.parametrize("route", ["/v1/models", "/health", "/metrics", "/v1/messages"])
def test_a_page_cannot_reach_loopback_under_its_own_name(server, route):
    def status(host):
        return server.http.get(route, headers={"Host": host}).status_code

    foreign = "rebound.example", "localhost.rebound.example:80", "127.0.0.1.rebound.example", "xlocalhost"
    assert set(map(status, foreign)) == {403}
    assert 403 not in map(status, ("LOCALHOST.:80", "app.localhost", "[::1]:80", "10.1.2.3"))


def test_the_compose_file_names_its_hosts():
    service = yaml.safe_load((REPOSITORY / "docker/compose.yaml").read_text())["services"]["xpu-llm"]
    options = parse(re.sub(r"\$\{\w+:-(.*?)}", r"\1", service["command"]).removeprefix("serve "))
    anywhere = SimpleNamespace(getsockname=lambda: (options.host, 8000))
    assert host_names(anywhere, options.host, None) == {"*"}
    assert {"*", "xpu-llm"} & host_names(anywhere, options.host, [options.allowed_hosts]) == {"xpu-llm"}


def test_a_huge_body_is_refused_before_it_is_sent(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000000000"
        connection.sendall(head + b"\r\n\r\n{")
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


def test_brackets_in_strings_are_not_nesting(server):
    body = {"prompt": '\\"' + "[" * 200, "max_tokens": 1}
    assert server.http.post("/v1/completions", json=body).status_code == 200
