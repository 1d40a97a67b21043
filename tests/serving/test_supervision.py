"""What clients see when the engine fails in ways that a plain restart does not mend."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import SMALL_MODEL
from tests.support.checkpoints import linked_copy
from tests.support.servers import ENDLESS, failed_start, last_error, serving, wait_for

POISON = 777


def complete(server, prompt, **more):
    body = {"prompt": prompt, "max_tokens": 40, "ignore_eos": True, "seed": 1, "logprobs": 1} | more
    return server.http.post("/v1/completions", json=body)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("crash", "Segmentation fault"), ("hang", "hung"), ("exhaust", "ran out of memory")]
)
def test_a_request_that_breaks_the_engine_alone_fails_and_the_others_go_on(faults, fault, cause):
    flags = (SMALL_MODEL, "--load-in-low-bit", "sym_int4", "--step-timeout", 2, "--max-num-batched-tokens", 8)
    innocent = [[10, 11, 12], list(range(100, 130)), [13]]
    with serving(*flags, *faults.flags, env=faults.env) as server, ThreadPoolExecutor() as pool:

        def ask(prompt):
            return pool.submit(complete, server, prompt, echo=True)

        expected = [ask(prompt).result().json()["choices"] for prompt in innocent]
        faults.order(fault, POISON)
        before = len(faults.steps)
        replies = [ask(prompt) for prompt in innocent[:2]]
        wait_for(lambda: len(faults.steps) > before)
        poisoned = ask([*range(20, 30), POISON])
        server.wait_for_health("restarting")
        replies.append(ask(innocent[2]))

        assert [reply.result().json()["choices"] for reply in replies] == expected
        assert poisoned.result().status_code == 500
        assert "when it ran alone" in poisoned.result().text
        assert cause in poisoned.result().text
        server.wait_for_health("ok")


@pytest.mark.slow
def test_when_restarts_keep_failing_everyone_is_told_why(tiny, faults):
    with serving(*tiny, *faults.flags, env=faults.env) as server, ThreadPoolExecutor() as pool:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            faults.order("raise")
            server.wait_for_health("the last try failed")
            unstreamed = pool.submit(server.http.post, "/v1/completions", json=ENDLESS)
            lines = list(lines)
        assert "4 restarts failed" in last_error(lines)
        assert "ZeroDivisionError" in last_error(lines)
        assert ["", "", ""] in [lines[at : at + 3] for at in range(len(lines))], (
            "no blank lines while it waited"
        )
        assert unstreamed.result().status_code == 503
        assert server.process.wait(60) == 1
        assert "4 restarts failed" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_a_restart_waits_for_weights_that_are_away_for_a_while(tiny, tmp_path):
    weights = linked_copy(tiny[0], tmp_path / "model") / "model.safetensors"
    with serving(weights.parent, *tiny[1:]) as server:
        expected = complete(server, [1, 2]).json()["choices"]
        weights.rename(tmp_path / "away")
        server.kill_engine()
        server.wait_for_health("model.safetensors")
        (tmp_path / "away").rename(weights)
        assert complete(server, [1, 2]).json()["choices"] == expected


def test_a_backend_that_cannot_compute_fails_the_start(tiny, faults):
    faults.order("exhaust")
    status, message = failed_start(*tiny, *faults.flags, env=faults.env)
    assert status == 3
    assert "ran out of memory" in message


@pytest.mark.slow
def test_an_idle_engine_is_left_alone_until_it_is_stopped(tiny):
    with serving(*tiny, "--step-timeout", 1.5) as server:
        engine = server.engine
        time.sleep(4)
        assert server.engine == engine
        engine.send_signal(signal.SIGSTOP)
        server.wait_for_health("restarting")
        assert complete(server, [1]).status_code == 200


@pytest.mark.slow
def test_a_step_longer_than_the_timeout_is_no_hang():
    flags = ("--dtype", "float32", "--threads", 1, "--max-num-batched-tokens", 4096, "--step-timeout", 1)
    with serving(SMALL_MODEL, *flags) as server:
        engine = server.engine
        body = {"prompt": list(range(100, 2100)), "max_tokens": 1, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            events = [line for line in response.iter_lines() if line]
        assert json.loads(events[0].removeprefix("data: "))["choices"][0]["finish_reason"]
        assert server.engine == engine
