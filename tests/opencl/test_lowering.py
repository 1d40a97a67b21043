"""The launches of published shapes, and Intel's compiler on them. Neither needs a device."""

import json
import subprocess
from importlib import import_module

import pytest

from tests.support import REPOSITORY
from xpu_llm.backends.opencl.source import Program
from xpu_llm.backends.opencl.variants import DP4A, DPAS
from xpu_llm.backends.selfcheck.trials import SIZES


@pytest.fixture
def script(monkeypatch):
    for folder in ("scripts", "scripts/gpu_kernels"):
        monkeypatch.syspath_prepend(REPOSITORY / folder)
    return import_module("opencl")


@pytest.mark.parametrize(
    ("model", "format"),
    [
        *(("Qwen2.5-7B", format) for format in ("rot4", "sym_int4", "bfloat16")),
        *(("gemma-2-2b", format) for format in ("rot3", "nf4")),
    ],
)
def test_a_dense_layer_takes_eight_launches(script, model, format):
    few, more = (script.step_calls(model, format, layers=layers) for layers in (1, 3))
    for variant in (DPAS[16], DP4A[8]):
        for size in SIZES:
            counts = [len(list(script.launches(calls, variant, size))) for calls in (few, more)]
            assert counts[1] - counts[0] == 2 * 8


@pytest.mark.slow
@pytest.mark.parametrize("target", ["acm-g10", "mtl-h", "bmg-g21"])
def test_the_kernels_build_for_an_arc(tmp_path, target):
    command = [REPOSITORY / "scripts/compile-gpu-kernels", "--backend", "opencl", "--out", tmp_path]
    done = subprocess.run([*command, "--target", target], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = json.loads((tmp_path / target / "kernels.json").read_text())
    assert len(kernels) == len(list((tmp_path / target).glob("*.bin"))) > 40
    counted = [kernel["name"] for kernel in kernels if "instructions_per_byte" in kernel]
    for words in ("tokens1-split", "rotated128", "rotated64"):
        assert any(words in name for name in counted)


@pytest.mark.slow
def test_the_inspection_finds_spills_doubles_and_a_dropped_product(script, tmp_path):
    def faults(target, source, options="", wants_dpas=False):
        return " ".join(script.faults(script.build(target, source, options, tmp_path / "k"), wants_dpas))

    doubles = "kernel void k(global double *x) { x[get_global_id(0)] *= x[0]; }"
    assert faults("bmg-g21", doubles) == "it uses fp64"

    calls = [call for call in script.step_calls("Qwen2.5-7B", "sym_int4") if call.op == "linear"]
    *_, product = script.launches(calls[:1], DPAS[16], SIZES[-1])
    program = product.program
    assert faults("bmg-g21", program.source, program.options, True) == ""
    assert "no dpas" in faults("acm-g10", program.source, program.options, True)
    defines = tuple((dict(program.defines) | {"TOKENS": "64"}).items())
    too_wide = Program(program.file, program.kernel, defines, program.items, program.lanes)
    assert "spills" in faults("bmg-g21", too_wide.source, program.options)
