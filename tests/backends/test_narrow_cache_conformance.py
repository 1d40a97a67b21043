"""The 8-bit caches on each backend: against the reference, torch's own rounding, and a float32 cache."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import REFERENCE, PagedSequences, attention_spec

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def cached_values(backend, values, dtype):
    """A token that sees only itself returns its own value, as the cache holds it."""
    count, head_dim = values.shape
    sequences = PagedSequences(backend, attention_spec(1, 1, head_dim, window=1), [count], dtype=dtype)
    sequences.qkv[0][:, -head_dim:] = values
    return sequences.step((0, 0, count))[1][:count]


@pytest.mark.parametrize(
    ("spec", "block_size", "dtype"),
    [
        (attention_spec(2, 2, 64), 16, torch.int8),
        (attention_spec(7, 1, 96, window=40, rope_width=24, output_gate=True), 5, torch.int8),
        (attention_spec(2, 1, 6, score_cap=2.5), 32, torch.int8),
        (attention_spec(4, 2, 128, window=70), 16, torch.float8_e4m3fn),
        (attention_spec(3, 1, 20), 7, torch.float8_e5m2),
    ],
)
def test_rope_store_and_attention(backend, spec, block_size, dtype):
    ours, theirs = (PagedSequences(b, spec, [140, 19], block_size, dtype) for b in (backend, REFERENCE))
    for pieces in ([(0, 0, 100), (1, 0, 1)], [(1, 1, 18), (0, 100, 139)], [(0, 139, 140), (1, 18, 19)]):
        (rotated, mixed), (expected_rotated, expected) = ours.step(*pieces), theirs.step(*pieces)
        assert_close(rotated, expected_rotated, atol=2e-5, rtol=1e-5)
        # A value that differs in its last bit now and then rounds to the next code.
        assert (mixed - expected).abs().median() < 1e-6
        assert_close(mixed, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", FLOAT8)
def test_floats_round_as_torchs_do_and_saturate(backend, dtype):
    levels = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    levels, most = levels[levels.isfinite()].sort().values, torch.finfo(dtype).max
    ties = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, ties, ties * 1.001, ties * 0.999, torch.tensor([1.1 * most, -1e30, 1e-20])])
    values = torch.cat([values, torch.zeros(-len(values) % 64)]).view(-1, 64)
    assert torch.equal(cached_values(backend, values, dtype), values.clamp(-most, most).to(dtype).float())


def test_integers_are_within_half_a_step_at_any_size(backend):
    values = torch.randn(6, 40) * torch.tensor([[1], [1e-12], [1e12], [0], [7], [1e-3]])
    steps = values.abs().amax(1, keepdim=True) / 127
    errors = (cached_values(backend, values, torch.int8) - values).abs()
    assert (errors <= 0.503 * steps).all()
    assert (errors > 0.3 * steps).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_integers_do_not_hide_what_is_not_finite(backend, poison):
    values = torch.randn(1, 16).index_fill(1, torch.tensor([5]), poison)
    assert not cached_values(backend, values, torch.int8).isfinite().all()


def test_a_keys_outlier_does_not_cost_the_other_dimensions_their_precision(backend):
    spec = attention_spec(1, 1, 128, rope_width=2)
    narrow, exact = (
        PagedSequences(b, spec, [60], dtype=d) for b, d in ((backend, torch.int8), (REFERENCE, torch.float32))
    )
    for sequences in (narrow, exact):
        sequences.qkv[0][:, 128 + 77] = 100
    ours, expected = (sequences.step((0, 0, 60))[1][:60] for sequences in (narrow, exact))
    assert (ours - expected).norm() / expected.norm() < 0.04  # 0.16 without the transform
