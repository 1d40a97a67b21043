"""What the conformance suite does not reach: 16-bit activations, every tile, and the order of sums."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support import REPOSITORY, quick_only
from tests.support.opencl import VARIANTS, VariantBackend
from tests.support.ops import (
    REFERENCE,
    PagedSequences,
    attention_spec,
    experts,
    ints,
    matrix,
    sample,
    scratch,
)
from xpu_llm.backends.ops import Logprobs
from xpu_llm.backends.selfcheck.trials import PROMPTS, SIZES, size_of
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import FORMATS

every_variant = pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)


def linear(backend, weight, x):
    out = torch.zeros(len(x), len(weight[1]), dtype=x.dtype)
    space = scratch(backend.traits.linear_scratch_bytes(weight[0], *x.shape))
    backend.linear(ints(len(x)), x, matrix(backend, *weight), None, space, out)
    return out


def relative_error(ours, expected):
    return float((ours.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize("variant", quick_only(list(VARIANTS), "emulated_dpas_8", "emulated_dpas_16"))
@pytest.mark.parametrize("name", quick_only(["sym_int4", "rot4"], "sym_int4"))
def test_integer_products_have_the_same_bits_in_every_variant(variant, name):
    torch.manual_seed(0)
    weight, x = (FORMATS[name], torch.randn(70, 1250)), torch.randn(140, 1250)
    expected = linear(VariantBackend("plain"), weight, x)
    for size, tokens in ((SIZES[0], 1), (PROMPTS, len(x))):
        assert torch.equal(linear(VariantBackend(variant, size), weight, x[:tokens]), expected[:tokens])


@every_variant
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("asym_int5", torch.float16),
        ("rot3", torch.bfloat16),
        ("rot6", torch.float16),
        ("nf4", torch.float16),
        ("fp8_e5m2", torch.float16),
        ("fp8_e4m3", torch.bfloat16),
        ("bfloat16", torch.bfloat16),
    ],
)
def test_a_product_in_16_bits_has_the_same_bits_in_every_tile(variant, name, dtype):
    torch.manual_seed(0)
    format, x = FORMATS[name], torch.randn(140, 1250).to(dtype)
    weight = format, torch.randn(70, 1250)
    whole = linear(VariantBackend(variant, PROMPTS), weight, x)
    values = REFERENCE.expand(matrix(REFERENCE, *weight), slice(None)).float()
    assert relative_error(whole, x.float() @ values.T) < 0.008
    for tokens in (1, 2, 19, 45):
        assert torch.equal(linear(VariantBackend(variant), weight, x[-tokens:]), whole[-tokens:])


@every_variant
@pytest.mark.parametrize("name", ["sym_int4", "rot4", "float16"])
def test_experts_in_16_bits_have_the_same_bits_in_every_tile(variant, name):
    torch.manual_seed(0)
    spec, x, scores = MoE(6, 5, 2, 40), torch.randn(70, 72).half(), torch.randn(70, 6)
    whole = experts(VariantBackend(variant, PROMPTS), spec, FORMATS[name], x, scores)[:70]
    assert (
        relative_error(whole - 1, experts(REFERENCE, spec, FORMATS[name], x.float(), scores)[:70] - 1) < 0.02
    )
    for tokens in (1, 19, 45):
        some = experts(VariantBackend(variant), spec, FORMATS[name], x[-tokens:], scores[-tokens:])
        assert torch.equal(some[:tokens], whole[-tokens:])


@every_variant
@pytest.mark.parametrize(
    ("spec", "dtype", "kv_dtype"),
    [
        (attention_spec(7, 1, 128), torch.float16, torch.float16),
        (attention_spec(10, 1, 40, window=1100, score_cap=3.0), torch.bfloat16, torch.int8),
        (attention_spec(2, 2, 256), torch.float16, torch.float8_e4m3fn),
    ],
)
def test_attention_has_the_same_bits_whether_or_not_a_long_context_is_split(variant, spec, dtype, kv_dtype):
    length = 3200  # its last parts have four tiles
    ours, theirs = (
        PagedSequences(b, spec, [length, 70], dtype=kv_dtype) for b in (VariantBackend(variant), REFERENCE)
    )
    ours.qkv = [qkv.to(dtype) for qkv in ours.qkv]
    theirs.qkv = [qkv.float() for qkv in ours.qkv]
    for sequences in (ours, theirs):
        sequences.step((0, 0, length - 40), attends=False)
    last = (0, length - 40, length), (1, 0, 70)
    whole, expected = (sequences.step(*last)[1][:110] for sequences in (ours, theirs))
    assert relative_error(whole[:40], expected[:40]) < (0.002 if dtype == kv_dtype else 0.03)
    assert size_of(110).least > 32
    for count in (1, 16):
        split = ours.step((1, 69, 70), (0, length - count, length))[1]
        assert torch.equal(split[: count + 1], whole[[109, *range(40 - count, 40)]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0},
        {"temperature": 0.8, "top_k": 3000, "top_p": 0.9, "bias": {299_999: 12.0, 1024: 11.0}},
        {"temperature": 2.0, "top_n_sigma": 1.0, "min_p": 0.3, "repetition_penalty": 2.0},
    ],
)
def test_sampling_over_more_chunks_than_a_work_group_has_items(settings):
    torch.manual_seed(0)
    logits, uniform = 4 * torch.randn(4, 300_000), torch.rand(4)
    allowed, history = torch.rand(4, 300_000) < 0.5, logits.topk(3).indices.flatten().tolist()
    allowed[0, :200_000] = False
    ours, expected = (
        sample(b, logits, uniform, history, 4, allowed=allowed, **settings)
        for b in (VariantBackend("plain"), REFERENCE)
    )
    assert torch.equal(ours, expected)


@pytest.mark.slow
def test_top_logprobs_that_tie_and_lie_in_one_stripe():
    logits = torch.zeros(1, 100_000)
    logits[0, 5::256] = torch.arange(391) // 3
    scores = Logprobs(ints(20), torch.ones(1), torch.zeros(1, 20).int(), torch.ones(1, 20))
    VariantBackend("plain").log_probabilities(ints(1), logits, ints(0), scores)
    expected = logits.log_softmax(1).sort(descending=True, stable=True)
    assert torch.equal(scores.top_tokens, expected.indices[:, :20].int())
    assert_close(scores.top_values, expected.values[:, :20])


@pytest.mark.slow
def test_the_plain_variant_conforms_on_pocl():
    if not (driver := Path("/etc/OpenCL/vendors/pocl.icd")).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs apt install pocl-opencl-icd")
    command = [sys.executable, "-m", "pytest", "--all", "-q", "tests/backends", "-k", "opencl_plain"]
    env = os.environ | {"OCL_ICD_VENDORS": str(driver)}
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout[-4000:]
