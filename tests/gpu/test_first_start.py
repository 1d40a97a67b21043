"""What a first start on a GPU learns, and what it must not hold against a kernel."""

import json
import re
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.gpu.test_serving import GREEDY, SMALL_STEPS, assert_agrees
from tests.support.gpus import B70, H100, StandIn
from tests.support.servers import ON_THE_CPU, SERVE, Server, serving, wait_for
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.base.sizes import GIB
from xpu_llm.ipc.messages import Failed, Mishap, WorkerConfig
from xpu_llm.memory.budget import Budget
from xpu_llm.platforms import oneapi
from xpu_llm.spec.devices import Gpu
from xpu_llm.supervisor import environment, verdicts
from xpu_llm.supervisor.executor import Status

slow = pytest.mark.slow
SETVARS = {
    "ONEAPI_ROOT": "/sdk",
    "CMPLR_ROOT": "/sdk/compiler/2025.3",
    "PATH": "/sdk/compiler/2025.3/bin:/usr/bin:/sdk-other/bin",
    "LD_LIBRARY_PATH": "/sdk/compiler/2025.3/lib:/opt/intel/oneapi/umf/latest/lib",
    "CXX": "icpx",
    "OCL_ICD_FILENAMES": "/sdk/compiler/2025.3/lib/libintelocl.so",
    "ONEAPI_DEVICE_SELECTOR": "level_zero:*",
}


def banned(folder):
    return {name for path in folder.rglob("kernels-*.json") for name in json.loads(path.read_text())["fatal"]}


@slow
@pytest.mark.parametrize("kernel", ["rope_store", "gated_activation", "sample"])
def test_a_graph_that_lacks_an_op_is_never_used(model, reference, tmp_path, kernel):
    gpu = StandIn(tmp_path, B70, graphs=f"lack {kernel}")
    for words in ("rows failed the self-check, so none is used", "in an earlier start"):
        with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server:
            assert server.log.count(words) == 1
            gpu.take_notes()
            assert_agrees(server, reference, GREEDY)
            assert gpu.take_notes()["graph"] == 0
        gpu.set(graphs=True)


@slow
def test_a_graph_whose_fused_kernel_is_wrong_is_never_used(model, reference, tmp_path):
    gpu = StandIn(tmp_path, H100, kind="cuda", kernel_faults={"activate_and_prepare": "wrong"})
    with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env) as server:
        assert "rows failed the self-check, so none is used" in server.log
        assert_agrees(server, reference, GREEDY)


@slow
@pytest.mark.parametrize("at_start", [True, False])
def test_after_a_graph_hangs_the_stream_goes_on_without_graphs(model, reference, tmp_path, at_start):
    gpu = StandIn(tmp_path, B70, graphs="hang" if at_start else True)
    with serving(*model, *gpu.flags, *SMALL_STEPS, "--step-timeout", 8, env=gpu.env) as server:
        gpu.set(graphs="hang")
        assert_agrees(server, reference, GREEDY)
        assert server.log.count("The engine hung") == 1
    assert banned(tmp_path) == {"graphs"}


@slow
def test_a_kernel_is_left_out_after_its_second_hang(model, reference, tmp_path):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable", "norm": "hangs"})
    with serving(*model, *gpu.flags, *SMALL_STEPS, "--step-timeout", 3, env=gpu.env) as server:
        assert_agrees(server, reference, GREEDY)
        assert server.log.count("The engine hung") == 2
    assert banned(tmp_path) == {"norm on Triton"}


@slow
def test_a_slow_compiler_is_no_hang(model, tmp_path):
    gpu = StandIn(
        tmp_path, B70, kernel_faults={"*": "unbuildable", "norm": "slow to build"}, build_seconds=45
    )
    with serving(*model, *gpu.flags, *SMALL_STEPS, "--step-timeout", 3, env=gpu.env) as server:
        assert "hung" not in server.log


@slow
@pytest.mark.parametrize("victim", ["Ctrl-C", "the server", "the engine"])
def test_a_kill_during_a_trial_bans_nothing(model, tmp_path, victim):
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable", "norm": "hangs"})
    command = map(str, (*SERVE, *ON_THE_CPU, *model, *gpu.flags, *SMALL_STEPS, "--port", 0))
    with (log := tmp_path / "log").open("w") as file:
        server = Server(subprocess.Popen(list(command), env=gpu.env, stdout=file, stderr=file), log)
    try:
        wait_for(lambda: (tmp_path / "notes").exists() and gpu.take_notes()["hang"])
        if victim == "the engine":
            server.engine.kill()
            wait_for(lambda: gpu.take_notes()["hang"])  # the next one tries the same kernel
        else:
            server.process.send_signal(signal.SIGINT if victim == "Ctrl-C" else signal.SIGKILL)
            server.process.wait(30)
    finally:
        server.process.kill()
        server.process.wait()
    assert banned(tmp_path) == set()


@pytest.mark.parametrize(
    ("end", "is_fatal"),
    [
        ("ctypes.string_at(0)", True),
        ("os.abort()", True),
        ("raise RuntimeError('UR_RESULT_ERROR_DEVICE_LOST')", True),
        ("raise MemoryError", False),
        ("raise KeyboardInterrupt", False),
        ("os.kill(os.getpid(), 15)", False),
        ("os.kill(os.getpid(), 9)", False),
    ],
)
def test_without_a_supervisor_only_a_crash_or_a_lost_device_bans(tmp_path, monkeypatch, end, is_fatal):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    program = (
        f"import ctypes, os, {AutotuneCache.__module__} as m\nwith m.AutotuneCache([]).risking('it'): {end}"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, cwd=tmp_path).returncode
    assert AutotuneCache([]).fatal == ({"it"} if is_fatal else set())
    assert not list(tmp_path.rglob("*.trial"))


def test_only_the_rank_at_fault_has_a_mishap():
    trying, failure = Status(risk=b"it"), Failed("", 1)
    waiting = replace(trying, is_waiting=True)
    assert verdicts.mishaps([waiting, trying], failure, is_stall=True) == {1: Mishap(b"it", True)}
    assert verdicts.mishaps([waiting, trying], Failed("", 1, from_outside=True), is_stall=True) == {}
    for code, expected in ((-signal.SIGSEGV, {0: Mishap(b"it", False)}), (-signal.SIGHUP, {})):
        assert verdicts.mishaps([replace(trying, exit_status=code), trying], failure, False) == expected


def test_a_full_page_cache_does_not_shrink_an_integrated_gpu():
    gpu = Gpu("a laptop's", "xpu", 30 * GIB, integrated=True, free_bytes=GIB)
    assert Budget(20 * GIB, gpu=gpu).device_bytes == 18 * GIB
    assert Budget(20 * GIB, gpu=replace(gpu, integrated=False)).device_bytes == GIB


def test_oneapi_is_stripped_and_settings_stay():
    kept = {name: SETVARS[name] for name in ("OCL_ICD_FILENAMES", "ONEAPI_DEVICE_SELECTOR")}
    assert oneapi.without_oneapi(SETVARS) == kept | {"PATH": "/usr/bin:/sdk-other/bin"}


@pytest.mark.parametrize("root", [sys.prefix, "/usr"])
def test_a_root_that_oneapi_shares_stays(root):
    given = {"CCL_ROOT": root, "PATH": f"{root}/bin"}
    assert oneapi.without_oneapi(given) == given


def test_a_torch_from_source_keeps_its_oneapi(monkeypatch):
    monkeypatch.setattr(oneapi, "installed_versions", lambda: {"torch": "2.13.0a0+git1234567"})
    assert oneapi.without_oneapi(SETVARS) == SETVARS


def test_only_the_triton_engine_on_arc_gets_another_environment(monkeypatch):
    def of(backend, torch="2.13.0+xpu"):
        monkeypatch.setattr(environment, "installed_versions", lambda: {"torch": torch})
        given = SETVARS | {"TRITON_CACHE_DIR": "/cache"}
        return environment.engine_environment(WorkerConfig("", None, backend, None, None, environment=given))

    assert all(of(backend).items() >= SETVARS.items() for backend in ("opencl", "cpu", "cuda"))
    assert "ONEAPI_ROOT" not in of("xpu")
    first, second = (of("xpu", torch)["TRITON_CACHE_DIR"] for torch in ("2.13.0+xpu", "2.14.0+xpu"))
    assert first != second
    assert first.startswith("/cache/")


@slow
def test_the_engine_starts_without_oneapi(model, tmp_path):
    noted = ["ONEAPI_ROOT", "TRITON_CACHE_DIR"]
    gpu = StandIn(tmp_path, B70, kernel_faults={"*": "unbuildable"}, noted_variables=noted)
    with serving(*model, *gpu.flags, *SMALL_STEPS, env=gpu.env | {"ONEAPI_ROOT": "/sdk"}):
        notes = gpu.take_notes()
    assert notes["ONEAPI_ROOT=None"]
    assert any(re.match(r"TRITON_CACHE_DIR=.*torch-2\.13\.0\+xpu", note) for note in notes)
