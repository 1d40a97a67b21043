"""Real servers of several rank processes."""

import json
import signal
from ipaddress import ip_address

import psutil
import pytest

from tests.serving.test_field_cases import BODIES, read_all, results
from tests.support import SMALL_MODEL
from tests.support.checkpoints import write_checkpoint
from tests.support.faults import Faults
from tests.support.plans import planned
from tests.support.servers import failed_start, serving, wait_for
from xpu_llm import LLM, SamplingParams
from xpu_llm.checkpoint.model_config import read_model_spec

RAY = "--distributed-executor-backend ray"
IN_FLOAT32 = "--dtype float32 --max-model-len 128 --max-num-seqs 8"
GREEDY = [body | {"max_tokens": 30} for body in BODIES if body["temperature"] == 0]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def on_one_rank():
    with serving(SMALL_MODEL, *IN_FLOAT32.split()) as server:
        return results(read_all(server, bodies=GREEDY))


def family(server):
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_alive, processes)), 30)


@pytest.mark.parametrize(
    "parallel",
    [
        *(
            pytest.param(parallel, marks=slow)
            for parallel in ("-tp 2", "-tp 3", "-tp 4", "-pp 2", f"-tp 2 {RAY}")
        ),
        "-tp 2 -pp 2",
    ],
)
def test_one_ranks_text_within_the_plan_on_loopback_and_nothing_left(small_model, on_one_rank, parallel):
    with serving(SMALL_MODEL, *f"{IN_FLOAT32} {parallel}".split()) as server:
        assert results(read_all(server, bodies=GREEDY)) == on_one_rank
        server.measure()
        plan = planned(read_model_spec(small_model / "config.json"), f"--device cpu {IN_FLOAT32} {parallel}")
        assert 0.9 * plan.host.peak_bytes <= server.peak_bytes <= plan.host.peak_bytes
        processes = family(server)
        listeners = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert len(listeners) > plan.limits.parallel.ranks
        assert all(ip_address(address.removeprefix("::ffff:")).is_loopback for address in listeners)
        # That process of Ray's would ask the clouds' metadata services.
        assert not any("dashboard.py" in word for process in processes for word in process.cmdline())
        assert "Traceback" not in server.log
    assert_all_end(processes)


@pytest.fixture(scope="module")
def tiny(small_model, tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("tiny"), "qwen2", vocab_size=49152)
    return folder, "--tokenizer", small_model, "--step-timeout", 3


@pytest.mark.parametrize(
    ("parallel", "rank", "fault"),
    [
        ("-tp 2", 1, "stopped by a signal"),
        *(
            pytest.param(parallel, rank, fault, marks=slow)
            for parallel, rank, fault in (
                *(("-tp 2 -pp 2", rank, ("killed", "stopped by a signal")[rank % 2]) for rank in range(4)),
                ("-tp 2", 0, "stopped by a signal"),
                ("-tp 2 --async-scheduling", 1, "killed"),
            )
        ),
    ],
)
def test_case_d_a_rank_is_stopped_or_killed_under_load(tiny, parallel, rank, fault):
    bodies = [body | {"max_tokens": 150, "stop": None} for body in BODIES]

    def strike():
        before.extend(server.ranks)
        before[rank].send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        server.wait_for_health("restarting")

    with serving(*tiny, *parallel.split()) as server:
        undisturbed, before = results(read_all(server, bodies=bodies)), []
        assert results(read_all(server, strike, bodies=bodies)) == undisturbed
        assert f"Rank {rank} was {fault}" in server.log
        assert "Traceback" not in server.log
        assert_all_end(before)
        after = family(server)
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert_all_end(after)


@slow
def test_a_rank_that_stops_while_idle_is_noticed(tiny):
    with serving(*tiny, "-pp", 2) as server:
        server.ranks[1].suspend()
        server.wait_for_log("Rank 1 was stopped by a signal")
        server.wait_for_health("ok")


@slow
def test_a_rank_that_hangs_in_its_work_is_told_from_those_that_wait(tiny, tmp_path):
    faults = Faults(tmp_path)
    with serving(*tiny, "-tp", 3, *faults.flags, env=faults.env) as server:
        body = {"prompt": [5, 6, 40_000], "max_tokens": 4, "temperature": 0}
        expected = server.http.post("/v1/completions", json=body).json()["choices"]
        faults.order("hang", 40_000 - 2 * 49152 // 3, once=True)  # as the last rank numbers that token
        assert server.http.post("/v1/completions", json=body).json()["choices"] == expected
        assert "The engine hung in rank 2:" in server.log


@slow
def test_a_killed_rank_on_ray(tiny):
    with serving(*tiny, "-tp", 2, *RAY.split()) as server:
        undisturbed = results(read_all(server))
        assert results(read_all(server, server.ranks[1].kill)) == undisturbed
        assert "on 127.0.0.1 was killed" in server.log
        processes = family(server)
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert_all_end(processes)


@slow
def test_the_python_api(on_one_rank):
    with LLM(SMALL_MODEL, device="cpu", dtype="float32", max_model_len=128, tensor_parallel_size=2) as llm:
        (reply,) = llm.generate(
            GREEDY[0]["prompt"], SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
        )
    assert reply.outputs[0].text == on_one_rank[0][0]


def test_what_cannot_be_split_is_refused(tiny, tmp_path):
    for flags, words in (
        (("-tp", 7), "more than the model's 6 heads"),
        (("-pp", 3), "more than the model's 2 layers"),
        (("-tp", 2, "--load-in-low-bit", "nf4", "--low-bit-save-path", tmp_path), "xpu-llm quantize"),
    ):
        status, message = failed_start(*tiny, *flags)
        assert (status, words in message) == (2, True), message


@slow
def test_a_wrong_checkpoint_ends_every_rank_with_its_cause(tiny, tmp_path):
    (tmp_path / "model.safetensors").symlink_to(tiny[0] / "model.safetensors")
    config = json.loads((tiny[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3, "layer_types": None}))
    status, message = failed_start(tmp_path, *tiny[1:], "-pp", 2)
    assert status == 2
    assert "On rank 1: " in message
    assert "lacks the tensor model.layers.2." in message
