"""Clients that leave, engines that die, signals, and memory."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import openai
import psutil
import pytest

from tests.support import DEFAULT_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving, wait_for
from xpu_llm.spec.sizes import GIB, MIB

# On the model below this would run for many minutes.
ENDLESS = {"prompt": [1, 2, 3], "max_tokens": 400_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def tiny(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder, "qwen2", max_position_embeddings=1 << 19)
    return folder, "--tokenizer", small_model, "--max-num-seqs", 1


def last_events(lines):
    *_, error, done = (line.removeprefix("data: ") for line in lines if line)
    assert done == "[DONE]"
    return json.loads(error)["error"]["message"]


def test_a_client_that_leaves_frees_its_place_and_the_key_is_checked(tiny):
    with serving(*tiny, "--api-key", "secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        assert server.http.get("/health").status_code == 200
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


def test_when_the_engine_dies_every_request_is_told_why(tiny):
    with serving(*tiny) as server, ThreadPoolExecutor() as pool:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            unstreamed = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
            wait([unstreamed], timeout=1)
            server.engine.kill()
            assert "killed" in last_events(lines)
        assert unstreamed.result().status_code == 503
        assert server.process.wait(60) == 1


def test_sigterm_ends_open_streams_properly(tiny):
    with serving(*tiny) as server:
        engine = server.engine
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            server.process.send_signal(signal.SIGTERM)
            assert "shutting down" in last_events(response.iter_lines())
        assert server.process.wait(60) == 0
        assert not engine.is_running()


def test_the_engine_has_torch_to_itself_and_does_not_outlive_the_server(tiny):
    with serving(*tiny) as server:
        engine = server.engine
        for process, has_torch in ((engine, True), (psutil.Process(server.process.pid), False)):
            assert any("libtorch" in region.path for region in process.memory_maps()) == has_torch

        def gone():
            try:
                return engine.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        server.process.kill()
        wait_for(gone)


def peak_under_load(server, users, prompt_tokens):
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
        return server.http.post("/v1/completions", json=body).status_code

    with ThreadPoolExecutor(users) as pool:
        replies = [pool.submit(ask, seed) for seed in range(users)]
        while wait(replies, timeout=0.05).not_done:
            server.measure()
    assert [reply.result() for reply in replies] == [200] * users
    return server.peak_bytes


def test_the_memory_limit_holds_and_is_used(small_model):
    with serving(small_model, "--load-in-low-bit", "sym_int4", "--memory-limit", "640MiB") as server:
        assert 0.8 * 640 * MIB < peak_under_load(server, users=8, prompt_tokens=500) <= 640 * MIB


@pytest.mark.slow
def test_the_default_model_with_4096_tokens_of_cache_stays_in_its_bound():
    with serving(DEFAULT_MODEL, "--load-in-low-bit", "sym_int4", "--num-gpu-blocks-override", 256) as server:
        peak = peak_under_load(server, users=2, prompt_tokens=4080)
        print(f"peak {peak / GIB:.3f} GiB")
        assert peak < 2.8 * GIB
