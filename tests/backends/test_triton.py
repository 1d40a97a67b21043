"""The kernels under each GPU's own tiles, on operands that span several of them, and in 16 bits."""

import os
import subprocess
from ctypes import c_int64
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.backends import test_encoder_ops_conformance, test_low_rank_conformance, test_spans_conformance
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
    scratch,
)
from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.gpu.candidates import candidates
from xpu_llm.backends.ops import NO_BLOCK
from xpu_llm.backends.selfcheck.trials import SIZES
from xpu_llm.backends.torch_ops import HostView
from xpu_llm.backends.triton import tiles
from xpu_llm.backends.triton.interpreted import InterpretedBackend
from xpu_llm.backends.triton.kernels import sampling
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

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.grids = {}  # of each kernel's latest launch

    def launch(self, launch):
        self.grids[launch.kernel.__name__] = launch.grid
        super().launch(launch)


@pytest.fixture(params=["NVIDIA", pytest.param("INTEL_XE", marks=pytest.mark.slow), "INTEL_A_SERIES"])
def gpu(request):
    torch.manual_seed(0)
    return Padded(1, c_int64(), replace(getattr(tiles, request.param), busy_programs=12))


@pytest.mark.parametrize("format", ["sym_int4", "asym_int5", "nf3", "fp8_e4m3", "bfloat16"])
def test_linear(gpu, format):
    for tokens, rows, columns in [(1, 19, 1100), (3, 9, 140), *[(131, 140, 140)] * gpu.tiles.matrix_unit]:
        weight, x = torch.randn(rows, columns), torch.randn(tokens, columns).mul(1024).round() / 1024
        extras = torch.randn(rows), torch.randn(tokens, rows)
        ours, theirs = (linear(b, matrix(b, FORMATS[format], weight), x, *extras) for b in (gpu, REFERENCE))
        assert_close(ours, theirs, atol=1e-3, rtol=1e-5)


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("name", ["rot3", "rot4", "rot5", "rot6"])
def test_a_rotated_linear(gpu, name):
    for tokens, rows, columns in [(1, 9, 1100), (3, 9, 256)]:
        format, weight = FORMATS[name].at_width(columns), torch.randn(rows, columns)
        x = torch.randn(tokens, columns)
        results = (linear(b, matrix(b, format, weight), x)[:tokens] for b in (gpu, REFERENCE))
        assert relative_error(*results) < 1e-3


@pytest.mark.parametrize("name", ["rot3", "rot6", "sym_int4", "asym_int4", "sym_int5", "sym_int8"])
def test_few_tokens_are_multiplied_in_integers_of_16_bits(name):
    torch.manual_seed(0)
    gpu = Padded(1, c_int64(), replace(tiles.NVIDIA, integers=tiles.Matmul(2, 2, 8, 1)))
    weight, x = torch.randn(7, 640), torch.randn(2, 640) * torch.tensor([[1e-20], [1e20]])
    x[:, 32:64], x[:, 70] = 0, x[:, 70].sign() * 2 ** x.abs().amax(1).log2().ceil() * (1 - 2**-20)
    ours, theirs = (linear(b, matrix(b, FORMATS[name], weight), x)[:2].double() for b in (gpu, REFERENCE))
    assert max(map(relative_error, ours, theirs)) < 2e-4
    assert gpu.grids.keys() == {"prepare", "linear_integers"}


@pytest.mark.parametrize(
    ("name", "group_size"), [("sym_int4", 32), ("asym_int4", 128), ("sym_int5", 32), ("sym_int8", 64)]
)
@pytest.mark.parametrize("tokens", [5, 40])
def test_weights_that_become_float16_two_at_a_time(name, group_size, tokens):
    torch.manual_seed(0)
    gpu, format = Padded(1, c_int64(), tiles.NVIDIA), FORMATS[name].in_groups_of(group_size)
    weight, x = torch.randn(37, 600), torch.randn(tokens, 600).half()
    ours = linear(gpu, matrix(gpu, format, weight), x)[:tokens]
    assert (
        relative_error(ours, linear(REFERENCE, matrix(REFERENCE, format, weight), x.float())[:tokens]) < 1e-3
    )


@pytest.mark.parametrize(("name", "tokens"), [("sym_int4", 1), ("rot4", 2), ("rot4", 3)])
def test_calls_that_run_together_give_the_same_bits_in_fewer_launches(name, tokens):
    torch.manual_seed(0)
    gpu, format = Padded(1, c_int64(), tiles.HOPPER), FORMATS[name].at_width(320)
    first, second = (
        matrix(gpu, format, torch.randn(rows, width) / 16) for rows, width in ((16, 320), (320, 8))
    )
    weight, start, results = torch.randn(320), torch.randn(tokens, 320).half(), []
    for run in (lambda calls: [call.run(gpu) for call in calls], gpu.run_together):
        calls, count, hidden, space = [], ints(tokens), start.clone(), scratch(4096)
        normed, projected, mixed = (torch.zeros(tokens, width).half() for width in (320, 16, 8))
        ops = Recorder(calls.append)
        ops.norm(count, hidden, weight, 1e-5, normed)
        ops.linear(count, normed, first, None, space, projected)
        ops.gated_activation(count, projected[:, :8], projected[:, 8:], "silu", mixed)
        ops.linear(count, mixed, second, None, space, hidden, accumulate=True)
        ops.norm(count, hidden, weight, 1e-5, hidden)  # in place, so it must stay apart
        ops.linear(count, hidden, first, None, space, projected)
        gpu.progress.value = 0
        run(calls)
        results.append((torch.cat([hidden, normed, projected, mixed], dim=1), gpu.progress.value))
    (apart, launches), (together, fewer) = results
    assert torch.equal(apart, together)
    assert (launches, fewer) == (9, 7)


@pytest.mark.slow
def test_the_ops_of_encoders_and_adapters(gpu):
    test_spans_conformance.test_spans(gpu, "images in chunks", 16)
    test_encoder_ops_conformance.test_layer_norm(gpu, 4200, True)
    test_encoder_ops_conformance.test_pool_rows(gpu)
    for adapters in ([3, -1, 0, 1, 0], test_low_rank_conformance.MIXED):
        test_low_rank_conformance.test_add_low_rank(gpu, (20, 0, 7, 1), 600, 70, torch.bfloat16, adapters)


def test_attention_over_parts_of_the_context(gpu):
    spec = attention_spec(2, 1, 20, window=45)
    ours, theirs = (PagedSequences(b, spec, [70, 9, 3], 5, torch.float16) for b in (gpu, REFERENCE))
    for pieces in ([(0, 0, 40), (1, 0, 1), (2, 0, 2)], [(1, 1, 8), (2, 2, 3), (0, 40, 69)], [(0, 69, 70)]):
        assert_close(ours.step(*pieces), theirs.step(*pieces), atol=2e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 45])
def test_a_few_new_tokens_share_out_their_context(gpu, window):
    gpu.tiles = replace(gpu.tiles, busy_programs=48)
    ours, theirs = (
        PagedSequences(b, attention_spec(1, 1, 16, window), [150, 9], 5) for b in (gpu, REFERENCE)
    )
    theirs.step((0, 0, 130), (1, 0, 8))
    ours.cache.copy_(theirs.cache)
    for pieces in ([(1, 8, 9), (0, 130, 134)], [(0, 134, 150)]):
        assert_close(ours.step(*pieces), theirs.step(*pieces), atol=2e-5, rtol=1e-5)
        assert gpu.grids["attend_prompts"][2] >= 3


@pytest.mark.slow
def test_without_a_matrix_unit_four_tokens_share_their_weights():
    gpu, format = Padded(1, c_int64(), tiles.INTEL_A_SERIES), FORMATS["sym_int4"]
    for columns in (600, 1024):  # with a mask and without
        weight, x = torch.randn(11, columns), torch.randn(7, columns)
        assert_close(
            *(linear(b, matrix(b, format, weight), x) for b in (gpu, REFERENCE)), atol=1e-3, rtol=1e-5
        )
    assert gpu.grids == {"linear_many": (2, 2)}
    x, scores = torch.randn(7, 36), torch.randn(7, 3)
    ours, theirs = (experts(b, MoE(3, 3, 2, 20), format, x, scores) for b in (gpu, REFERENCE))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    assert "experts_many" in gpu.grids


@pytest.mark.parametrize(("device", "expected"), [("INTEL_A_SERIES", [3, 33, 257]), ("INTEL_XE", [257])])
def test_where_expanding_the_weights_is_a_candidate(device, expected):
    found = candidates("xpu", getattr(tiles, device), HostView(), None, c_int64())
    matmul = next(candidate for candidate in found if candidate.name == "matmul")
    call = Call("linear", {"weight": matrix(REFERENCE, FORMATS["nf4"], torch.randn(8, 64))})
    assert [size.least for size in SIZES if matmul.supports(call, size)] == expected


def test_experts(gpu):
    spec = MoE(3, 3, 2, 20)
    for tokens in (1, 3, *[70] * gpu.tiles.matrix_unit):
        x, scores = torch.randn(tokens, 36), torch.randn(tokens, 3)
        ours, theirs = (experts(b, spec, FORMATS["sym_int4"], x, scores) for b in (gpu, REFERENCE))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-5)


def test_rotated_experts(gpu):
    for tokens in (1, 3):
        x, scores = torch.randn(tokens, 36), torch.randn(tokens, 3)
        results = (experts(b, MoE(3, 3, 2, 20), FORMATS["rot4"], x, scores) for b in (gpu, REFERENCE))
        assert relative_error(*(out[:tokens] - 1 for out in results)) < 2e-3


def test_recurrent_state_across_tiles(gpu):
    ours, theirs = (RecurrentSequences(b, GatedDeltaNet(1, 1, 100, 20, 4), [20]) for b in (gpu, REFERENCE))
    for piece in ((0, 0, 18, NO_BLOCK, 0), (0, 18, 19, 0, 0), (0, 19, 20, 0, 1)):
        assert_close(ours.step(piece), theirs.step(piece))


def test_sampling_across_tiles(gpu):
    logits, uniform = 3 * torch.randn(3, 2100), torch.rand(3)
    settings = {"temperature": 1.5, "top_k": 300, "top_p": 0.9, "repetition_penalty": 3.0}
    history = logits.argmax(1).tolist()
    assert torch.equal(*(sample(b, logits, uniform, history, **settings) for b in (gpu, REFERENCE)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "reads_the_row"),
    [
        ({"top_k": 20}, False),
        ({"top_k": 40, "top_p": 0.8, "min_p": 0.01}, False),
        ({"top_p": 0.7}, False),
        ({"top_n_sigma": 1.0, "top_p": 0.9}, False),
        ({"top_k": 3000, "top_p": 0.99}, True),
        ({"top_p": 0.9, "temperature": 30}, True),
        ({"top_n_sigma": 4.0, "top_p": 0.9, "temperature": 30}, True),
    ],
)
def test_sampling_cuts_among_the_best_tokens_if_they_suffice(monkeypatch, settings, reads_the_row):
    torch.manual_seed(0)
    gpu, lengths = Padded(1, c_int64(), replace(tiles.INTEL_XE, search_bits=4)), set()
    logits, uniform = 4 * torch.randn(4, 9000), torch.tensor([0.1, 0.5, 0.8, 0.999])
    logits[1] = logits[1].round()  # ties
    logits[2, :60] += 12  # neighbours, as in a real vocabulary

    def kept(source, length, *others, original=sampling._kept):
        lengths.add(
            length
            if isinstance(length, int)
            else int(getattr(length, "value", None) or length.handle.data[0])
        )
        return original(source, length, *others)

    monkeypatch.setattr(sampling, "_kept", kept)
    settings = {"temperature": 1.0} | settings
    assert torch.equal(*(sample(b, logits, uniform, **settings) for b in (gpu, REFERENCE)))
    assert (9000 in lengths) == reads_the_row
    assert (gpu.grids["survey"], gpu.grids["weigh"]) == ((4, 5), (4, 9))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"top_k": 12}, {"top_p": 0.95}])
def test_sampling_when_one_lane_has_all_the_best_tokens(settings):
    gpu, logits = Padded(1, c_int64(), tiles.INTERPRETER), torch.zeros(5, 4096)
    logits[:, : 14 * 16 : 16] = 20 - torch.arange(14) / 100
    uniform = torch.tensor([0, 0.4, 0.7, 0.9, 0.99])
    assert torch.equal(*(sample(b, logits, uniform, temperature=1.0, **settings) for b in (gpu, REFERENCE)))


def test_norm_in_16_bits_across_tiles(gpu):
    x, weight = (300 * torch.randn(3, 1500)).half(), torch.randn(1500)
    expected = torch.nn.functional.rms_norm(x.float(), [1500], weight, 1e-5).half()
    gpu.norm(ints(3), x, weight, 1e-5, x)
    assert_close(x, expected)


@pytest.mark.parametrize(
    "flags",
    [
        ["--target", "sm_80", "--format", "sym_int4", "--model", "Qwen2.5-7B"],
        pytest.param(["--target", "bmg-g21", "--format", "sym_int4"], marks=pytest.mark.slow),
        pytest.param([], marks=pytest.mark.slow),
    ],
    ids=["one_target", "b_series", "all"],
)
def test_the_kernels_compile_and_decoding_spills_nothing(tmp_path, flags):
    command = [REPOSITORY / "scripts/compile-gpu-kernels", "--out", tmp_path, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    binaries = [path for path in tmp_path.glob("*/*") if path.suffix in (".cubin", ".bin")]
    assert len(binaries) == result.stdout.count(": built") > 20
    assert all(path.read_bytes().startswith(b"\x7fELF") for path in binaries)
