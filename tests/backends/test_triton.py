"""The kernels under each GPU's own tiles, on operands that span several of them, and in 16 bits."""

import os
import subprocess
from ctypes import c_int64
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support import REPOSITORY
from tests.support.ops import (
    REFERENCE,
    PagedSequences,
    RecurrentSequences,
    attention_spec,
    experts,
    ints,
    linear,
    matrix,
    sample,
)
from xpu_llm.backends.ops import NO_BLOCK
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton import tiles
from xpu_llm.backends.triton.interpreted import InterpretedBackend
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import FORMATS

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="this process compiles")


class PaddedView(HostView):
    """Launches for more rows than there are, as a graph does."""

    def bound(self, count):
        return 1 << (int(count) - 1).bit_length()


class Padded(InterpretedBackend):
    view = PaddedView()


@pytest.fixture(params=["NVIDIA", pytest.param("INTEL_XE", marks=pytest.mark.slow), "INTEL_A_SERIES"])
def gpu(request):
    torch.manual_seed(0)
    return Padded(1, c_int64(), replace(getattr(tiles, request.param), busy_programs=12))


@pytest.mark.parametrize("format", ["sym_int4", "asym_int5", "nf3", "fp8_e4m3", "bfloat16"])
def test_linear(gpu, format):
    for tokens, rows, columns in [(1, 19, 1100), (3, 19, 140), *[(131, 140, 140)] * gpu.tiles.matrix_unit]:
        weight, x = torch.randn(rows, columns), torch.randn(tokens, columns)
        extras = torch.randn(rows), torch.randn(tokens, rows)
        ours, theirs = (linear(b, matrix(b, FORMATS[format], weight), x, *extras) for b in (gpu, REFERENCE))
        assert_close(ours, theirs, atol=1e-3, rtol=1e-5)


def test_attention_over_parts_of_the_context(gpu):
    spec = attention_spec(2, 1, 20, window=45)
    ours, theirs = (PagedSequences(b, spec, [70, 9, 3], 5, torch.float16) for b in (gpu, REFERENCE))
    for pieces in ([(0, 0, 40), (1, 0, 1), (2, 0, 2)], [(1, 1, 8), (2, 2, 3), (0, 40, 69)], [(0, 69, 70)]):
        assert_close(ours.step(*pieces), theirs.step(*pieces), atol=2e-5, rtol=1e-5)


def test_experts(gpu):
    spec = MoE(3, 3, 2, 20)
    for tokens in (1, 3, *[70] * gpu.tiles.matrix_unit):
        x, scores = torch.randn(tokens, 36), torch.randn(tokens, 3)
        ours, theirs = (experts(b, spec, FORMATS["sym_int4"], x, scores) for b in (gpu, REFERENCE))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_recurrent_state_across_tiles(gpu):
    ours, theirs = (RecurrentSequences(b, GatedDeltaNet(1, 1, 100, 20, 4), [20]) for b in (gpu, REFERENCE))
    for piece in ((0, 0, 18, NO_BLOCK, 0), (0, 18, 19, 0, 0), (0, 19, 20, 0, 1)):
        assert_close(ours.step(piece), theirs.step(piece))


def test_sampling_across_tiles(gpu):
    logits, uniform = 3 * torch.randn(3, 2100), torch.rand(3)
    settings = {"temperature": 1.5, "top_k": 300, "top_p": 0.9, "repetition_penalty": 3.0}
    history = logits.argmax(1).tolist()
    assert torch.equal(*(sample(b, logits, uniform, history, **settings) for b in (gpu, REFERENCE)))


def test_norm_in_16_bits_across_tiles(gpu):
    x, weight = (300 * torch.randn(3, 1500)).half(), torch.randn(1500)
    expected = torch.nn.functional.rms_norm(x.float(), [1500], weight, 1e-5).half()
    gpu.norm(ints(3), x, weight, 1e-5, x)
    assert_close(x, expected)


@pytest.mark.parametrize(
    "flags",
    [
        ["--target", "sm_80", "--format", "sym_int4", "--model", "Qwen2.5-7B"],
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["one_target", "all"],
)
def test_the_kernels_compile_and_decoding_spills_nothing(tmp_path, flags):
    command = [REPOSITORY / "scripts/compile-gpu-kernels", "--out", tmp_path, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    binaries = [path for path in tmp_path.glob("*/*") if path.suffix in (".cubin", ".bin")]
    assert len(binaries) == result.stdout.count(": built") > 20
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in binaries)
