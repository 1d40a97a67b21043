"""Real servers whose models take turns."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import REPOSITORY
from tests.support.completions import GREEDY, complete, streamed
from tests.support.servers import failed_start, last_error, serving, wait_for

FOR_ONE = "--memory-limit", "520MiB"
LONG = {"max_tokens": 1500, "temperature": 1, "seed": 1}


def write_list(path, small_model, **entries):
    models = [{"served-model-name": name, **entry} for name, entry in entries.items()]
    common = {"tokenizer": str(small_model), "max-model-len": 4096, "max-num-seqs": 2, "models": models}
    path.write_text(json.dumps(common, default=str))
    return "--config", path


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.http.get("/v1/models").json()["data"]}


@contextmanager
def in_background():
    with ThreadPoolExecutor(4) as pool:
        yield pool.submit


@pytest.fixture(scope="module")
def turns(models, small_model, tmp_path_factory):
    """With room for one engine. The third model's weights are cut off."""
    shutil.copytree(models[0], broken := (folder := tmp_path_factory.mktemp("turns")) / "broken")
    with (broken / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 100)
    entries = {name: {"model": model} for name, model in zip("abc", (*models, broken), strict=True)}
    with serving(*write_list(folder / "list.yaml", small_model, **entries), *FOR_ONE) as server:
        assert "They take turns" in server.log
        assert server.http.get("/health").status_code == 200
        assert server.http.post("/tokenize", json={"model": "b", "prompt": "Hi"}).json()["count"] == 1
        assert (set(states(server).values()), server.ranks) == ({"unloaded"}, [])
        server.expected = {name: complete(server, model=name, **LONG)[0] for name in "ab"}
        assert server.expected["a"] != server.expected["b"]
        yield server


def test_a_stream_finishes_before_its_model_leaves_and_a_busy_one_starves_nobody(turns):
    def keep_busy():
        while not other.done():
            assert complete(turns, model="b", **LONG)[0] == turns.expected["b"]

    with in_background() as start:
        other = start(streamed, turns, lambda: None, model="a:latest", **LONG)
        busy = [start(keep_busy) for _ in range(3)]
        while not all(task.done() for task in busy):
            assert len(turns.ranks) <= 1
            turns.measure()
            time.sleep(0.02)
        assert [other.result(), *(task.result() for task in busy)] == [turns.expected["a"], None, None, None]
    assert turns.peak_bytes < 520 << 20


def test_an_engine_that_is_killed_while_loading_or_serving_cuts_no_stream(turns):
    complete(turns, model="b")
    (old,) = turns.ranks
    with in_background() as start:
        reply = start(streamed, turns, lambda: None, model="a", **LONG)
        wait_for(lambda: [rank for rank in turns.ranks if rank != old])[0].kill()
        assert turns.http.get("/health").status_code == 200
        assert reply.result() == turns.expected["a"]
    assert streamed(turns, lambda: turns.ranks[0].kill(), model="a", **LONG) == turns.expected["a"]


def test_one_that_cannot_load_harms_no_other(turns):
    with in_background() as start:
        failing = start(turns.http.post, "/v1/completions", json=GREEDY | {"model": "c", "stream": True})
        assert "The model c cannot be loaded" in last_error(failing.result().text.splitlines())
    again = turns.http.post("/v1/completions", json=GREEDY | {"model": "c"})
    assert (again.status_code, "model.safetensors" in again.text) == (503, True)
    assert turns.http.get("/health").status_code == 200
    assert complete(turns, **LONG)[0] == turns.expected["a"]
    assert states(turns) == {"a": "loaded", "b": "unloaded", "c": "unloaded"}


def test_bad_requests_load_nothing_and_metrics_name_each_model(turns):
    before = states(turns)
    assert "'a', 'b', 'c'" in turns.http.post("/v1/completions", json=GREEDY | {"model": "d"}).text
    assert turns.http.post("/v1/completions", json={"model": "b", "prompt": [1] * 5000}).status_code == 400
    assert turns.http.post("/v1/embeddings", json={"model": "b", "input": "Hi"}).status_code == 400
    assert states(turns) == before
    families = list(text_string_to_metric_families(turns.http.get("/metrics").text))
    (tokens,) = (family for family in families if family.name == "vllm:generation_tokens")
    counts = {sample.labels["model_name"]: sample.value for sample in tokens.samples}
    assert min(counts["a"], counts["b"]) >= LONG["max_tokens"] > counts["c"] == 0


def test_those_that_fit_together_stay_until_they_are_idle_for_long(models, small_model, tmp_path):
    entries = {"a": {"model": models[0]}, "b": {"model": models[1], "sleep-idle-seconds": 0.5}}
    with serving(*write_list(tmp_path / "list.yaml", small_model, **entries)) as server:
        complete(server, model="a")
        files, (first,) = psutil.Process(server.process.pid).num_fds(), server.ranks
        streamed(server, lambda: wait_for(lambda: len(server.ranks) == 2), model="b", **LONG)
        server.wait_for_log("Unloaded b")
        assert (server.ranks, states(server)) == ([first], {"a": "loaded", "b": "unloaded"})
        wait_for(lambda: psutil.Process(server.process.pid).num_fds() <= files + 1, 5)
        server.process.terminate()
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_one_that_cannot_fit_alone_stops_the_start(models, small_model, tmp_path):
    entries = {"a": {"model": models[0]}, "b": {"model": models[1], "num-gpu-blocks-override": 1 << 20}}
    status, message = failed_start(*write_list(tmp_path / "list.yaml", small_model, **entries), *FOR_ONE)
    assert (status, "model 2 (b): Refused" in message) == (3, True)


@pytest.mark.slow
def test_real_models_switch_within_the_limit_through_kills():
    script = REPOSITORY / "scripts/switch_check.py"
    assert subprocess.run([sys.executable, script, "--switches", "8"]).returncode == 0
