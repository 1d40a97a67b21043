"""The row ops of encoders and vision towers, against torch's own functions."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import ints, output
from xpu_llm.backends.torch_ops import ACTIVATIONS
from xpu_llm.layers.kind import Activation


@pytest.mark.parametrize(("width", "has_bias"), [(7, True), (384, False), (1153, True)])
def test_layer_norm(backend, width, has_bias):
    x, weight = output(3, width), torch.randn(width)
    x[:3] = torch.randn(3, width) + torch.tensor([[0], [100], [-3]])  # a large mean must not cost digits
    bias, expected, out = torch.randn(width) if has_bias else None, x.clone(), output(3, width)
    exact = (None if t is None else t.double() for t in (weight, bias))
    expected[:3] = torch.nn.functional.layer_norm(x[:3].double(), [width], *exact, 1e-3)
    for target in (out, x):
        backend.layer_norm(ints(3), x, weight, bias, 1e-3, target)
        assert_close(target, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activate(backend, activation):
    x, out = output(3, 301), output(3, 301)
    x[:3] = torch.linspace(-9, 9, 301) * torch.tensor([[1], [1e-3], [1e4]])
    expected = torch.cat([ACTIVATIONS[activation](x[:3].double()).float(), x[3:]])
    for target in (out, x):
        backend.activate(ints(3), x, activation, target)
        assert_close(target, expected, atol=2e-6, rtol=2e-6)


def test_a_gate_through_the_exact_gelu(backend):
    both, out = 2 * torch.randn(2, 90), output(2, 45)
    backend.gated_activation(ints(2), both[:, :45], both[:, 45:], "gelu", out)
    assert_close(out[:2], torch.nn.functional.gelu(both[:, :45]) * both[:, 45:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("rows", [2, 40])
def test_gather_rows_skips_negative_indices(backend, accumulate, rows):
    x, out, indices = torch.randn(rows, 50)[:, 4:41], torch.randn(6, 37), ints(rows - 1, -1, 0, 0, -7, 1)
    expected = out.clone()
    expected[[0, 2, 3]] = x[[rows - 1, 0, 0]] + accumulate * out[[0, 2, 3]]
    backend.gather_rows(ints(5), indices, x, out, accumulate)
    assert torch.equal(out, expected)


def test_pool_rows(backend):
    x, out, bounds = torch.randn(300, 277), output(4, 277), [(0, 1), (1, 300), (5, 5), (3, 10)]
    expected = out.clone()
    expected[:4] = torch.stack([x[start:end].mean(0).nan_to_num() for start, end in bounds])
    backend.pool_rows(ints(4), *(ints(*column, 0, 0) for column in zip(*bounds, strict=True)), x, out)
    assert_close(out, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("bounds", [(-0.5, 1.25), (-torch.inf, torch.inf)])
def test_clamp(backend, bounds):
    x, out = torch.randn(5, 70), output(3, 60)
    x[0, 9] = torch.nan
    clamped = x[:3, 3:40].clamp(*bounds)
    for target, columns in ((out, slice(20, 57)), (x, slice(3, 40))):
        expected = target.clone()
        expected[:3, columns] = clamped
        backend.clamp(ints(3), x[:, 3:40], torch.tensor(bounds), target[:, columns])
        assert_close(target, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits(narrow, dtype):
    x, floats, (weight, bias) = torch.randn(9, 70).to(dtype), torch.randn(4, 70), torch.randn(2, 70)
    count, indices, bounds = ints(3), ints(3, 0, 1), torch.tensor([-0.5, 0.5])
    wide, out, pooled = x.float(), torch.zeros(3, 70, dtype=dtype), torch.zeros(1, 70)

    def assert_out_is(expected):
        assert_close(out, expected[:3].to(dtype), atol=1e-3, rtol=1e-2)

    narrow.layer_norm(count, x, weight, bias, 1e-6, out)
    assert_out_is(torch.nn.functional.layer_norm(wide, [70], weight, bias, 1e-6))
    narrow.activate(count, x, "gelu", out)
    assert_out_is(torch.nn.functional.gelu(wide))
    narrow.clamp(count, x, bounds, out)
    assert_out_is(clamped := wide.clamp(-0.5, 0.5))
    narrow.gather_rows(count, indices, floats, out, accumulate=True)
    assert_out_is(clamped[:3] + floats[indices])
    narrow.gather_rows(count, indices, floats, out)
    assert torch.equal(out, floats[indices].to(dtype))
    narrow.pool_rows(count, ints(0, 3, 6), ints(3, 6, 9), x, out)
    assert_out_is(wide.view(3, 3, -1).mean(1))
    narrow.pool_rows(ints(1), ints(0), ints(9), x, pooled)
    assert_close(pooled[0], wide.mean(0))
