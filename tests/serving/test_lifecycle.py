"""Clients that leave or crowd in, signals, and memory."""

import os
import random
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import openai
import psutil
import pytest

from scripts import heavy_clients
from tests.support import DEFAULT_MODEL, REPOSITORY, SMALL_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.plans import planned
from tests.support.servers import ENDLESS, SERVE, last_error, serving, wait_for
from xpu_llm.base.sizes import GIB, MIB
from xpu_llm.checkpoint.model_config import read_model_spec


def test_a_client_that_leaves_frees_its_place_and_the_key_is_checked(tiny):
    with serving(*tiny, "--api-key", "secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.http.get("/health").status_code == server.http.get("/live").status_code == 200
        server.http.headers["Authorization"] = "Bearer secret"

        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            next(response.iter_lines())
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=ENDLESS, timeout=0.5)
        stopped = server.http.post("/v1/completions", json=ENDLESS | {"stop": list("aeiou")}, timeout=60)
        assert stopped.json()["choices"][0]["finish_reason"] == "stop"
        # There is one place, so this is served only if all three were taken out of the engine.
        assert server.http.post("/v1/completions", json={"prompt": [1]}, timeout=60).status_code == 200
        assert "Traceback" not in server.log


@pytest.mark.parametrize("overlap", ["--async-scheduling", "--no-async-scheduling"])
def test_work_stops_within_two_steps_of_a_client_leaving(faults, overlap):
    # Steps of 64 tokens on one thread take long, beside the moment that the server needs to notice.
    flags = (SMALL_MODEL, "--threads", 1, "--max-num-batched-tokens", 64, "--api-key", "k", overlap)
    with serving(*flags, *faults.flags, env=faults.env) as server:
        server.http.headers["Authorization"] = "Bearer k"
        for stream in (False, True):
            first = len(faults.steps)
            body = {"prompt": [1000 + stream] * 4000, "stream": stream}
            with server.connect(body, "Authorization: Bearer k"):
                wait_for(lambda first=first: len(faults.steps) > first)
            left = len(faults.steps)
            server.wait_for_log("The client left", times=1 + stream)
            server.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1}).raise_for_status()
            assert len(faults.steps) - 1 - left <= 2


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_neither_others_nor_the_exit(tiny):
    chatty = ENDLESS | {"stream": True, "logprobs": 20, "n": 4}
    with serving(*tiny, "--max-num-seqs", 5, "--shutdown-timeout", 0) as server, server.connect(chatty):
        # By its end the other client has been sent far more than sockets hold.
        reply = server.http.post("/v1/completions", json=ENDLESS | {"max_tokens": 4000})
        assert reply.json()["usage"]["completion_tokens"] == 4000
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_full_queue_answers_429_and_takes_requests_again(tiny):
    with serving(*tiny, "--max-queued-requests", 2) as server, ExitStack() as streams:
        for _ in range(3):
            response = server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True})
            assert streams.enter_context(response).status_code == 200
        with pytest.raises(openai.RateLimitError, match="--max-queued-requests") as refused:
            server.client.completions.create(model="", prompt=[1], stream=True)
        assert int(refused.value.response.headers["Retry-After"]) > 0
        assert server.http.get("/health").status_code == 200
        streams.close()
        server.wait_for_log("The client left", times=3)
        assert server.http.post("/v1/completions", json={"prompt": [1], "n": 9}).status_code == 200


def test_every_response_carries_its_request_id(server):
    for method, path, status in [
        ("GET", "/live", 200),
        ("GET", "/none", 404),
        ("POST", "/v1/completions", 400),
    ]:
        response = server.http.request(method, path, headers={"X-Request-Id": f"a b{status}"})
        assert (response.status_code, response.headers["X-Request-Id"]) == (status, f"a b{status}")
        server.wait_for_log(f"Request a b{status}: {method} {path}, {status}")
    assert len({server.http.get("/health").headers["X-Request-Id"] for _ in range(2)}) == 2


def test_probes_are_answered_while_files_are_still_coming(tiny, tmp_path):
    template = tmp_path / "template.jinja"
    os.mkfifo(template)  # reading it never ends
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [*SERVE, *map(str, (*tiny, "--port", port, "--chat-template", template))]
    transport = httpx.HTTPTransport(retries=8)
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60) as http,
    ):
        try:
            assert http.get("/live").status_code == 200
            health = http.get("/health")
            assert (health.status_code, "downloading" in health.text) == (503, True)
        finally:
            process.kill()


@pytest.mark.slow
def test_a_log_that_nobody_reads_stops_nothing(tiny):
    command = [*SERVE, *map(str, tiny), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Ready")).split()[2]
            with httpx.Client(base_url=url, headers={"X-Request-Id": "x" * 200}, trust_env=False) as http:
                assert {http.get("/live").status_code for _ in range(1500)} == {200}
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_sigterm_lets_requests_finish_even_through_a_restart(tiny):
    with serving(*tiny, "--shutdown-timeout", 600) as server:
        body = ENDLESS | {"stream": True, "max_tokens": 3000}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            server.kill_engine()
            server.process.terminate()
            *_, last, done = filter(None, response.iter_lines())
        assert ('"finish_reason":"length"' in last, done) == (True, "data: [DONE]")
        assert server.process.wait(60) == 0
        assert "1 open requests get 600 seconds" in server.log


@pytest.mark.parametrize(("seconds", "signals"), [(0.5, 1), (600, 2)])
def test_sigterm_ends_the_rest_properly(tiny, seconds, signals):
    with serving(*tiny, "--shutdown-timeout", seconds) as server:
        engine = server.engine
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            for _ in range(signals):
                server.process.terminate()
                server.wait_for_log("Shutting down")
            assert "shutting down" in last_error(response.iter_lines())
        assert server.process.wait(60) == 0
        assert not engine.is_running()


def test_the_engine_has_torch_to_itself_and_does_not_outlive_the_server(tiny):
    with serving(*tiny) as server:
        server.kill_engine()
        server.wait_for_health("ok")
        engine = server.engine
        for process, has_torch in ((engine, True), (psutil.Process(server.process.pid), False)):
            assert any("libtorch" in region.path for region in process.memory_maps()) == has_torch

        def gone():
            try:
                return engine.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        engine.send_signal(signal.SIGSTOP)  # so that it cannot leave by itself
        server.process.kill()
        wait_for(gone)


def peak_under_load(server, users, prompt_tokens, **fields):
    def ask(seed):
        prompt = random.Random(seed).choices(range(100, 40_000), k=prompt_tokens)
        body = {
            "prompt": prompt,
            "max_tokens": 16,
            "top_p": 0.9,
            "echo": True,
            "logprobs": 5,
            "ignore_eos": True,
        }
        # Scoring full-length prompts takes minutes on two cores that another test shares.
        return server.http.post("/v1/completions", json=body | fields, timeout=1200).status_code

    with ThreadPoolExecutor(users) as pool:
        replies = [pool.submit(ask, seed) for seed in range(users)]
        while wait(replies, timeout=0.05).not_done:
            server.measure()
    assert [reply.result() for reply in replies] == [200] * users
    return server.peak_bytes


@pytest.mark.slow
def test_the_memory_limit_holds_and_is_used(small_model):
    with serving(small_model, "--load-in-low-bit", "sym_int4", "--memory-limit", "640MiB") as server:
        # The plan leaves room for a grammar in each request of a batch.
        schema = {"properties": {f"field_{index}": {"type": "string"} for index in range(16)}}
        peak_under_load(server, users=48, prompt_tokens=80, structured_outputs={"json": schema})
        # And for the bodies that cost the most to read.
        with heavy_clients.costly_bodies(server.url) as costly:
            for connection in costly:
                while not select.select([connection], [], [], 0.005)[0]:
                    server.measure()
    assert 0.8 * 640 * MIB < server.peak_bytes <= 640 * MIB


@pytest.mark.slow
def test_the_default_model_with_4096_tokens_of_cache_stays_in_its_bound():
    with serving(DEFAULT_MODEL, "--load-in-low-bit", "sym_int4", "--num-gpu-blocks-override", 256) as server:
        peak = peak_under_load(server, users=2, prompt_tokens=4080)
        print(f"peak {peak / GIB:.3f} GiB")
        assert peak < 2.8 * GIB


@pytest.mark.slow
def test_scoring_a_full_context_over_a_large_vocabulary_stays_in_the_plan(small_model, tmp_path):
    write_checkpoint(tmp_path, "qwen2", vocab_size=151_936, max_position_embeddings=4096)
    with serving(tmp_path, "--tokenizer", small_model, "--max-num-seqs", 1) as server:
        peak = peak_under_load(server, users=1, prompt_tokens=4080)
    assert (
        peak
        <= planned(read_model_spec(tmp_path / "config.json"), "--device cpu --max-num-seqs 1").host.peak_bytes
    )


@pytest.mark.slow
def test_512_streams_all_finish_and_health_answers_meanwhile(small_model):
    with serving(small_model, "--load-in-low-bit", "sym_int4") as server:
        script = [sys.executable, REPOSITORY / "scripts/crowd.py", server.url, "--prompt-tokens", "0"]
        assert "512 streams finished" in subprocess.check_output(script, text=True)
