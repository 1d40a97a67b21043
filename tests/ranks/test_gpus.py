"""Several stand-in GPUs: which collectives carry their activations, and how layers are shared out."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.gpu.conftest import model, reference  # noqa: F401 (fixtures)
from tests.gpu.test_serving import GREEDY, SMALL_STEPS, assert_agrees
from tests.support import REPOSITORY
from tests.support.gpus import A770, B70, H100, StandIn
from tests.support.plans import write_config
from tests.support.servers import serving
from xpu_llm.base.sizes import GIB
from xpu_llm.distributed.between_gpus import wanted_library
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.spec.devices import Gpu, GpuUse

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("asked", "collectives", "ccl", "split", "chosen", "warning"),
    [
        ("", {"xccl": None}, None, "-tp", "gloo", None),
        ("xccl", {"xccl": None}, None, "-tp", "xccl", None),
        ("ccl", {"xccl": None, "ccl": None}, "2.13.0+xpu", "-pp", "ccl", None),
        ("ccl", {"ccl": None}, "2.8.0", "-tp", "gloo", "it is not installed"),
        ("ccl", {"ccl": "raises"}, "2.13.0", "-tp", "gloo", "init_device_fds"),
        ("xccl", {"xccl": "corrupts"}, None, "-pp", "gloo", "it changes what it carries"),
        ("", {"nccl": None}, None, "-tp", "nccl", None),
    ],
)
def test_the_choice_of_library(model, reference, tmp_path, asked, collectives, ccl, split, chosen, warning):  # noqa: F811
    kind, gpus = ("cuda", (H100, H100)) if "nccl" in collectives else ("xpu", (A770, A770))
    gpu = StandIn(tmp_path, *gpus, kind=kind, collectives=collectives)
    if ccl:
        gpu.install_ccl(ccl)
    env = gpu.env | {"XPU_LLM_COLLECTIVES": asked}
    with serving(*model, *gpu.flags, *SMALL_STEPS, split, 2, env=env) as server:
        notes = gpu.take_notes()
        assert notes["GPU 0"] == notes["GPU 1"] > 0
        assert_agrees(server, reference, GREEDY)
        notes = gpu.take_notes()
        assert f"2 ranks linked by {chosen}" in server.log
        assert {name for name in collectives if notes[name]} == {chosen} - {"gloo"}
        assert notes["graph"] > 0
        assert ("through main memory" in server.log) == bool(warning)
        assert warning in server.log if warning else "Warning" not in server.log


@slow
@pytest.mark.parametrize(
    ("fault", "warning"),
    [("corrupts", "On rank 1, its sums are wrong"), ("hangs", "while it checked the GPUs' collectives")],
)
def test_a_library_that_failed_is_not_tried_at_the_next_start(model, reference, tmp_path, fault, warning):  # noqa: F811
    gpu = StandIn(tmp_path, A770, A770, collectives={"xccl": fault}, kernel_faults={"*": "unbuildable"})
    flags = *model, *gpu.flags, *SMALL_STEPS, "-tp", 2, "--step-timeout", 5
    for words in (warning, "it failed in an earlier start"):
        with serving(*flags, env=gpu.env | {"XPU_LLM_COLLECTIVES": "xccl"}) as server:
            assert words in server.log
            assert "linked by gloo" in server.log
            assert_agrees(server, reference, GREEDY)
        gpu.set(collectives={"xccl": None})


@pytest.mark.parametrize("kind", ["xpu", "cpu"])
@pytest.mark.parametrize("asked", ["auto", "xccl"])
def test_opencl_always_goes_through_the_host(kind, asked):
    use = GpuUse(Gpu("any", kind, GIB), GIB, GIB)
    assert (
        wanted_library(WorkerConfig("", None, "opencl", None, None, gpu_use=use, collectives=asked)) is None
    )


def test_the_compose_file_has_what_xccl_needs():
    service = yaml.safe_load((REPOSITORY / "docker/compose.yaml").read_text())["services"]["xpu-llm"]
    assert "SYS_PTRACE" in service["cap_add"]
    assert any(volume.startswith("/dev/dri/by-path:/dev/dri/by-path") for volume in service["volumes"])


def test_a_pipeline_over_unequal_gpus_fits_where_even_shares_would_not(tmp_path):
    small, large = A770 | {"total_memory": 6 * GIB}, B70 | {"total_memory": 16 * GIB}
    gpu, config = StandIn(tmp_path, small, large), write_config(tmp_path, "Qwen2.5-7B-Instruct")
    command = [
        sys.executable,
        "-c",
        "import xpu_llm.cli.main as m; exit(m.main())",
        "plan",
        config,
        *gpu.flags,
    ]
    done = subprocess.run([*command, "-pp", "2", "--json"], env=gpu.env, capture_output=True, text=True)
    first, second = (plan := json.loads(done.stdout))["ranks"]
    assert plan["fits"]
    assert first["weights_bytes"] + second["weights_bytes"] > 2 * 6 * GIB
    assert first["peak_bytes"] <= 0.9 * 6 * GIB < second["peak_bytes"] <= 0.9 * 16 * GIB
