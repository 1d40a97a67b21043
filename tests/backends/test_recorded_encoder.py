"""The self-checks and the graphs, on a recording with the ops of encoders, towers and adapters."""

import json
import subprocess
import sys
from ctypes import c_int64

import pytest
import torch
from torch.testing import assert_close

from tests.backends.recorded_encoder import pooled_rows
from tests.support import REPOSITORY
from tests.support.gpus import A770, B70, H100, StandIn
from tests.support.opencl import present_card
from tests.support.ops import REFERENCE
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.interface import create_backend
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.base.sizes import GIB
from xpu_llm.spec.devices import GpuUse


def assert_is_right(rows, tolerance=1e-2):
    assert_close(rows, pooled_rows(REFERENCE, "float32"), atol=tolerance, rtol=0)


def on_a_stand_in(gpu):
    command = sys.executable, "-m", "tests.backends.recorded_encoder", gpu.flags[1]
    done = subprocess.run(command, env=gpu.env, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert_is_right(torch.tensor(result["rows"]))
    return result["faults"], done.stderr


def test_on_the_cpu():
    assert_is_right(pooled_rows(CpuBackend(1, c_int64()), "float32"), 1e-5)


@pytest.mark.slow
def test_in_opencl():
    backend = create_backend(OPENCL, 1, c_int64(), GpuUse(present_card(), GIB, GIB))
    assert_is_right(pooled_rows(backend, "float16"))
    assert [finding for finding in backend.self_check.findings if finding.fault] == []


@pytest.mark.slow
@pytest.mark.parametrize(("card", "kind"), [(B70, "xpu"), (A770, "xpu"), (H100, "cuda")])
def test_in_a_graph(tmp_path, card, kind):
    gpu = StandIn(tmp_path, card, kind=kind)
    faults, log = on_a_stand_in(gpu)
    assert faults == []
    assert "Warning" not in log
    assert gpu.take_notes()["graph"] > 0


@pytest.mark.slow
def test_each_wrong_kernel_is_replaced(tmp_path):
    ops = {name: name for name in ("gather_rows", "layer_norm", "clamp", "pool_rows")}
    ops |= {"activate_rows": "activate", "project_up": "add_low_rank", "attend_prompts": "attention"}
    _, log = on_a_stand_in(StandIn(tmp_path, B70, kernel_faults=dict.fromkeys(ops, "wrong")))
    assert [op for op in ops.values() if f"failed the self-check for {op} " not in log] == []


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["project_up", "pool_rows"])
def test_a_graph_that_lacks_a_kernel_is_dropped(tmp_path, kernel):
    assert "the graph for" in on_a_stand_in(StandIn(tmp_path, B70, graphs=f"lack {kernel}"))[1]
