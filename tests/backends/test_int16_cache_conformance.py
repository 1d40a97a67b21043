"""The CPU's cache of 16-bit integers: against the reference's, and beside float16."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

from tests.backends.test_narrow_cache_conformance import cached_values
from tests.support.ops import REFERENCE, PagedSequences, attention_spec, ints, poisoned_cache
from xpu_llm.backends.ops import BlockCopies


@pytest.mark.parametrize(
    ("spec", "block_size"),
    [
        (attention_spec(2, 2, 64), 16),
        (attention_spec(7, 1, 96, window=40, rope_width=24, output_gate=True), 5),
        (attention_spec(2, 1, 6, score_cap=2.5), 32),
        (attention_spec(2, 1, 116, has_sinks=True, window=33, is_chunked=True), 7),
        (attention_spec(2, 1, 512), 16),
        (attention_spec(3, 1, 40, rope_width=8, is_latent=True), 5),
    ],
)
def test_rope_store_and_attention(cpu, spec, block_size):
    ours, theirs = (PagedSequences(b, spec, [140, 19], block_size, torch.int16) for b in (cpu, REFERENCE))
    for pieces in ([(0, 0, 100), (1, 0, 1)], [(1, 1, 18), (0, 100, 139)], [(0, 139, 140), (1, 18, 19)]):
        assert_close(ours.step(*pieces), theirs.step(*pieces), atol=2e-3, rtol=0)


@pytest.mark.parametrize("outlier", [1, 300])
def test_it_is_about_as_exact_as_float16(cpu, outlier):
    def attended(backend, dtype):
        sequences = PagedSequences(backend, attention_spec(1, 1, 128, rope_width=2), [300], dtype=dtype)
        sequences.qkv[0][:, 77] += outlier / 10  # as Qwen2's biases add to queries and keys
        sequences.qkv[0][:, 128 + 77] += outlier
        return sequences.step((0, 0, 300))[1][:300]

    exact = attended(REFERENCE, torch.float32)
    assert (attended(cpu, torch.int16) - exact).norm() < 2 * (attended(cpu, torch.float16) - exact).norm()


def test_values_of_any_size_do_not_overflow(cpu):
    values = torch.randn(6, 40) * torch.tensor([[1], [1e-12], [1e12], [0], [7], [1e-3]])
    values[4, 1:] = 0
    errors = (cached_values(cpu, values, torch.int16) - values).abs()
    assert (errors <= values.norm(dim=1, keepdim=True) / 30000).all()


# In a query, a key and a value. An infinite key may score -inf, and is then hidden in floats too.
@pytest.mark.parametrize(("poison", "place"), [*product([torch.nan, torch.inf], [3, 35]), (torch.nan, 19)])
def test_it_does_not_hide_what_is_not_finite(cpu, poison, place):
    sequences = PagedSequences(cpu, attention_spec(1, 1, 16), [3], dtype=torch.int16)
    sequences.qkv[0][2, place] = poison
    assert sequences.step((0, 0, 3))[1][:3].isfinite().all(1).tolist() == [True, True, False]


@pytest.mark.parametrize("block_size", [16, 5])
def test_blocks_that_were_copied_away_and_back_elsewhere_attend_the_same(cpu, block_size):
    spec = attention_spec(4, 2, 20)
    moved, still = (PagedSequences(cpu, spec, [100], block_size, torch.int16) for _ in range(2))
    for sequences in (moved, still):
        sequences.step((0, 0, 99))
    blocks = moved.tables[0].clone()
    count, swapped = ints(len(blocks)), torch.arange(len(blocks), dtype=torch.int32) + 1
    swap = poisoned_cache(spec, cpu.traits.cache_slots((len(blocks) + 1) * block_size), torch.int16)
    cpu.copy_blocks(BlockCopies(count, blocks, swapped), block_size, moved.cache, swap)
    moved.tables[0] = blocks.roll(1)
    cpu.copy_blocks(BlockCopies(count, swapped, moved.tables[0]), block_size, swap, moved.cache)
    assert torch.equal(moved.step((0, 99, 100))[1], still.step((0, 99, 100))[1])
