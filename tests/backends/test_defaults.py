"""A backend need only write the kernels that pay."""

from dataclasses import replace

import pytest

from tests.support import quick_only
from tests.support.engines import ids, make_engine, run_requests
from tests.support.families import write_model
from tests.support.plans import run_config_for
from xpu_llm.backends.cpu import arguments
from xpu_llm.backends.cpu.traits import CPU, CpuTraits
from xpu_llm.backends.ops import OP_NAMES
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.backends.triton.ops import TritonOps
from xpu_llm.backends.triton.traits import INTERPRETED
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.memory.planner import plan
from xpu_llm.spec.backends import BackendTraits

REQUEST = EngineRequest(list(range(5, 45)), 6, top_logprobs=0)


class NoKernels(BackendTraits):
    implementation = "xpu_llm.backends.interface:Backend"


def reply(folder, backend):
    (output,) = run_requests(make_engine(folder, "float32", backend), [REQUEST])
    return ids(output.generated), pytest.approx([token.logprob for token in output.generated], abs=1e-3)


@pytest.mark.parametrize("family", quick_only(["qwen3_next", "gemma2"], "qwen3_next"))
def test_a_backend_without_any_kernel_serves(tmp_path, monkeypatch, family):
    write_model(tmp_path, family)
    tokens, logprobs = reply(tmp_path, "cpu")
    monkeypatch.setattr("xpu_llm.engine.runner.backend_traits", lambda name: NoKernels())
    monkeypatch.setattr("xpu_llm.backends.interface.Backend.traits", NoKernels(), raising=False)
    assert reply(tmp_path, "plain") == (tokens, logprobs.expected)


def test_an_op_that_the_cpu_lacks_keeps_its_place_among_the_kernels(tmp_path, monkeypatch):
    write_model(tmp_path, "gemma2")
    tokens, logprobs = reply(tmp_path, "cpu")
    monkeypatch.delitem(arguments.KERNELS, "norm")
    monkeypatch.delitem(arguments.KERNELS, "soft_cap")
    assert reply(tmp_path, "cpu") == (tokens, logprobs.expected)


def test_the_traits_name_the_kernels_that_there_are():
    assert CPU.kernels == OP_NAMES & arguments.KERNELS.keys() == OP_NAMES - {"add"}
    assert INTERPRETED.kernels == {
        op for op in OP_NAMES if getattr(TritonOps, op) is not getattr(TorchOps, op)
    }


@pytest.mark.parametrize(("lacking", "is_needed"), [("attention", True), ("experts", False)])
def test_the_plan_has_room_for_a_default_that_the_model_needs(lacking, is_needed):
    class Lacking(CpuTraits):
        kernels = CPU.kernels - {lacking}

    config = replace(run_config_for("SmolLM2-1.7B-Instruct", "--device cpu"), traits=Lacking())
    assert (plan(config).device.reserves.get("op temporaries", 0) > 0) == is_needed
