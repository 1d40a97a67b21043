"""The self-check must pass a right kernel on weights as trained models have them, and fail a wrong one."""

from ctypes import c_int64
from dataclasses import replace

import pytest
import torch

from tests.support.ops import ints, matrix, scratch
from xpu_llm.backends.calls import Call
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.selfcheck.trials import SIZES, Trial
from xpu_llm.quant.formats import FORMATS

ROWS, COLUMNS = 192, 512


def faults(name, kind, seed, spoil=lambda out: None):
    """The CPU's kernel rounds its inputs to 8 bits, as a GPU's does."""
    torch.manual_seed(seed)
    backend, values = CpuBackend(1, c_int64()), torch.randn(ROWS, COLUMNS) / 20
    if kind == "unused tokens":
        values[-64:] = values[-1].clone()
    elif kind == "a massive row":
        values[5] *= 300
    weight = matrix(backend, FORMATS[name], values)
    if kind == "massive inputs" and weight.format.is_rotated:
        scales = torch.ones(1, COLUMNS).index_fill_(1, torch.arange(0, COLUMNS, 100), 0.01)
        weight = replace(weight, column_scales=scales)
        backend.pack(weight, 0, backend.quantize(weight.format, values / scales))
    operands = {"count": ints(0), "x": torch.zeros(16, COLUMNS), "weight": weight, "bias": None}
    operands |= {"scratch": scratch(backend.traits.linear_scratch_bytes(weight.format, 16, COLUMNS))}
    call = Call("linear", operands | {"out": torch.zeros(16, ROWS), "accumulate": False})

    def run(call):
        call.run(backend)
        spoil(call.operands["out"])

    return [Trial(backend.unpack, c_int64(), call, size, {}).fault(run, run) for size in SIZES[:3]]


@pytest.mark.parametrize("name", ["sym_int4", "sym_int8", "rot4"])
@pytest.mark.parametrize("kind", ["plain", "unused tokens", "a massive row", "massive inputs"])
def test_a_right_product_passes_and_a_wrong_one_fails(name, kind):
    assert {fault for seed in range(20) for fault in faults(name, kind, seed)} == {None}
    assert all(faults(name, kind, 0, lambda out: out[:, 1::8].zero_()))


@pytest.mark.parametrize("name", ["sym_int4", "rot4"])
def test_a_product_that_is_a_little_off_fails(name):
    assert all(faults(name, "plain", 0, lambda out: out.mul_(1.04)))
