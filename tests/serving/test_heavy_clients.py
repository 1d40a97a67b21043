"""No client takes the server past its plan, or keeps it from the others. The soak measures the waits."""

import json
import select
from concurrent.futures import ThreadPoolExecutor, wait
from http.client import HTTPResponse

import pytest

from scripts import heavy_clients
from tests.serving.test_other_routes import figures
from tests.support import SMALL_MODEL, quick_only
from tests.support.servers import ENDLESS, SERVE, last_error, serving, wait_for
from xpu_llm.base.sizes import MIB

SHORT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


@pytest.fixture(scope="module")
def server():
    flags = "--load-in-low-bit", "sym_int4", "--memory-limit", "600MiB"
    with serving(SMALL_MODEL, *flags, "--chat-template", heavy_clients.LOOPING_TEMPLATE) as server:
        yield server
        assert "Traceback" not in server.log


def within_the_limit(server, work):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while wait([running], timeout=0.02).not_done:
            server.measure()
    assert server.peak_bytes <= 600 * MIB
    return running.result()


def response_on(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


@pytest.mark.parametrize("case", quick_only(range(len(heavy_clients.COSTLY_BODIES)), 0, 5))
def test_a_costly_body_stays_in_the_plan(server, case):
    path, body = heavy_clients.COSTLY_BODIES[case]
    response = within_the_limit(server, lambda: server.http.post(path, json=body))
    assert response.status_code == 200 or (response.status_code, len(response.text) < 1000) == (400, True)


def test_stalled_uploads_share_a_budget_and_get_a_408(server):
    def stall():
        with heavy_clients.stalled_uploads(server.url) as stalled:
            large = SHORT | {"padding": "a" * 500_000}
            assert server.http.post("/v1/chat/completions", json=large).status_code == 200
            return response_on(stalled[0])

    status, reply = within_the_limit(server, stall)
    assert (status, b"stalled" in reply) == (408, True)


@pytest.mark.parametrize(
    "crowd", quick_only(["many_choices", "new_grammars", "looping_chats"], "many_choices")
)
def test_a_short_request_passes_a_crowd(server, crowd):
    def ask():
        with getattr(heavy_clients, crowd)(server.url) as others:
            server.http.get("/live")  # which is accepted after them
            assert server.http.post("/v1/chat/completions", json=SHORT).status_code == 200
            assert len(select.select(others, [], [], 0)[0]) < len(others) / 2
        server.http.post("/v1/chat/completions", json=SHORT).raise_for_status()
        wait_for(lambda: is_idle(server))

    within_the_limit(server, ask)


def is_idle(server):
    seen = figures(server)
    return seen["vllm:num_requests_running"] + seen["vllm:num_requests_waiting"] == 0


@pytest.mark.slow
def test_a_large_reply_is_sent_within_the_plan_and_a_larger_one_is_refused(server):
    def ask(prompts):
        return server.http.post("/v1/completions", json=heavy_clients.scored_batch(prompts, 400), timeout=900)

    choices = within_the_limit(server, lambda: ask(48)).json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [401] * 48
    assert ask(256).json()["error"]["code"] == "reply_too_large"


@pytest.mark.slow
def test_a_reply_that_nobody_reads_ends_with_the_reason(tiny):
    body = ENDLESS | {"logprobs": 20, "stream": True}
    with (
        serving(
            *tiny, "--max-model-len", 4096, "--max-num-seqs", 16, "--num-gpu-blocks-override", 1024
        ) as server,
        heavy_clients.connections(
            server.url, [heavy_clients.request_bytes("/v1/completions", body | {"n": 256})]
        ) as (unread,),
    ):
        wait_for(lambda: not is_idle(server))
        wait_for(lambda: is_idle(server), 600)
        status, events = response_on(unread)
    assert status == 200
    assert "was not read" in last_error(events.decode().splitlines())


@pytest.mark.slow
def test_idle_connections_leave_the_files_for_a_restart(tiny):
    command = "bash", "-c", 'ulimit -n 256 && exec "$@"', "-", *SERVE
    body = ENDLESS | {"max_tokens": 3000, "stream": True}
    with serving(*tiny, command=command) as server:
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            server.engine.suspend()
            with heavy_clients.idle(server.url) as idle:
                assert idle[0].recv(1) == b""  # closed to make room
                server.engine.kill()
                *_, last, done = filter(None, lines)
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert "with 1 open request" in server.log
