"""What the native backend promises beyond conformance: a row's bits do not depend on the other rows."""

import itertools
import subprocess
from ctypes import c_int64
from pathlib import Path

import pytest
import torch

from tests.support.arm import host_command
from tests.support.ops import (
    PagedSequences,
    RecurrentSequences,
    attention_spec,
    every_format,
    experts,
    ints,
    linear,
    matrix,
    output,
    scratch,
)
from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.library import INSTRUCTION_SET_VARIABLE, library_path, runnable_instruction_sets
from xpu_llm.backends.ops import NO_BLOCK
from xpu_llm.base.errors import InputError
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import SYM_INT4


@every_format
def test_a_product_is_the_same_in_any_batch(cpu, format):
    weight, x = matrix(cpu, format, torch.randn(70, 200)), torch.randn(75, 200)
    together = linear(cpu, weight, x)
    for tokens in range(1, 10):
        assert torch.equal(linear(cpu, weight, x[20 : 20 + tokens])[:tokens], together[20 : 20 + tokens])


@pytest.mark.skipif("amx" not in runnable_instruction_sets(), reason="needs AMX")
@every_format
def test_the_matrix_unit_gives_the_vector_units_bits(format):
    backends = [CpuBackend(2, c_int64(), library_path(name)) for name in ("amx", "avx512_vnni")]
    for columns in (32, 200, 256, 288, 1000):
        values = torch.randn(70, columns)
        weights = [matrix(backend, format, values) for backend in backends]
        for tokens in (*range(12, 35), 47, 49, 63, 64, 65, 131):
            x = torch.randn(tokens, columns)
            on_tiles, on_vectors = map(linear, backends, weights, [x, x])
            assert torch.equal(on_tiles, on_vectors), (columns, tokens)


@pytest.mark.parametrize("spec", [attention_spec(3, 1, 64), attention_spec(2, 2, 20, window=150)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.int16, torch.int8, torch.float8_e4m3fn])
def test_attention_is_the_same_however_it_is_cut_and_paged(cpu, spec, dtype):
    whole = PagedSequences(cpu, spec, [300], 16, dtype).step((0, 0, 300))[1]
    for block_size, cuts in ((32, [0, 1, 3, 127, 129, 200, 299, 300]), (7, [0, 250, *range(251, 301)])):
        sequences = PagedSequences(cpu, spec, [300], block_size, dtype)
        for start, end in itertools.pairwise(cuts):
            assert torch.equal(sequences.step((0, start, end))[1][: end - start], whole[start:end])


def test_experts_are_the_same_in_any_batch(cpu):
    spec, x, scores = MoE(4, 4, 3, 40), torch.randn(99, 72), torch.randn(99, 4)
    together = experts(cpu, spec, SYM_INT4, x, scores)
    for rows in (slice(50, 51), slice(3, 10)):
        assert torch.equal(experts(cpu, spec, SYM_INT4, x[rows], scores[rows])[:-2], together[rows])


def test_a_state_is_the_same_however_its_tokens_are_cut(cpu):
    sequences = RecurrentSequences(cpu, GatedDeltaNet(1, 2, 20, 70, 4), [30])
    whole = sequences.step((0, 0, 30, NO_BLOCK, 0))[1]
    for start, end in itertools.pairwise([0, 1, 3, 20, 21, 30]):
        assert torch.equal(
            sequences.step((0, start, end, 1 if start else NO_BLOCK, 1))[1][:-2], whole[start:end]
        )


def test_more_threads_than_cores_lose_no_task():
    crowded, alone = CpuBackend(16, c_int64()), CpuBackend(1, c_int64())
    weight = matrix(alone, SYM_INT4, torch.randn(700, 64))
    for tokens in [1, 2, 9, 70] * 200:
        x = torch.randn(tokens, 64)
        assert torch.equal(linear(crowded, weight, x), linear(alone, weight, x))


def test_too_little_scratch_is_an_error_not_an_overrun():
    backend = CpuBackend(1, c_int64())
    weight = matrix(backend, SYM_INT4, torch.randn(32, 64))
    with pytest.raises(ValueError, match="scratch"):
        backend.linear(ints(4), torch.randn(4, 64), weight, None, scratch(100), output(4, 32))


def test_the_instruction_set_is_the_fastest_unless_one_is_named(monkeypatch):
    monkeypatch.delenv(INSTRUCTION_SET_VARIABLE, raising=False)
    assert runnable_instruction_sets()[0] in CpuBackend(1, c_int64()).description
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, "Portable")
    assert "portable" in CpuBackend(1, c_int64()).description
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, "mmx")
    with pytest.raises(InputError, match=r"mmx cannot run here.*portable"):
        CpuBackend(1, c_int64())


def test_detection_agrees_with_the_kernel():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    runnable = runnable_instruction_sets()
    assert ("avx2" in runnable) == ({"avx2", "fma", "f16c"} <= flags)
    assert ("avx512_vnni" in runnable) == ({"avx512_vnni", "avx512bw"} <= flags)
    assert "amx" not in runnable or "amx_int8" in flags
    assert "avx_vnni" not in runnable or "avx_vnni" in flags
    assert ("neon" in runnable) == ("asimddp" in flags)


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "answer"), [("neoverse-n1", b"1"), ("cortex-a72", b"0")])
def test_detection_on_arm_with_and_without_dot_products(processor, answer):
    assert subprocess.check_output(host_command(processor, "portable", "supports", "neon")) == answer
