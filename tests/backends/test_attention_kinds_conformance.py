"""Sinks, chunks, shared and latent caches, and the other ways of turning, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import REFERENCE, PagedSequences, attention_spec, ints, matrix, output, scratch
from xpu_llm.base.sizes import round_up
from xpu_llm.layers.rope import QueryScaling
from xpu_llm.layers.weight import EXPERT_ROW_MULTIPLE
from xpu_llm.quant.formats import FORMATS

INTERLEAVED = {"is_interleaved": True}
SPECS = {
    "sinks": attention_spec(6, 2, 24, window=21, has_sinks=True),
    "chunks": attention_spec(4, 2, 16, window=40, is_chunked=True, rope=INTERLEAVED),
    "scaled": attention_spec(2, 1, 32, rope_width=2, rope={"query_scaling": QueryScaling(1, 1)}),
    "latent": attention_spec(7, 1, 44, rope_width=8, is_latent=True, rope=INTERLEAVED),
    "long latent": attention_spec(3, 1, 576, rope_width=64, is_latent=True),
    "long heads": attention_spec(2, 1, 512),
}
STEPS = [(0, 0, 135), (1, 0, 3)], [(0, 135, 150), (1, 3, 4)], [(0, 150, 151)]


@pytest.mark.parametrize(
    ("name", "block_size", "dtype"),
    [
        *((name, 16, torch.float32) for name in SPECS),
        ("latent", 5, torch.bfloat16),
        ("latent", 16, torch.int8),
        ("scaled", 16, torch.int8),
    ],
)
def test_store_and_attend(backend, name, block_size, dtype):
    ours, theirs = (PagedSequences(b, SPECS[name], [151, 4], block_size, dtype) for b in (backend, REFERENCE))
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2  # a value may round to its neighbour
    for step in STEPS:
        assert_close(ours.step(*step), theirs.step(*step), atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_layer_that_shares_a_cache_reads_it_and_leaves_it_alone(backend, dtype):
    sequences = PagedSequences(backend, spec := attention_spec(4, 2, 16), [40], dtype=dtype)
    expected, before = sequences.step((0, 0, 40))[1], sequences.cache.clone()
    sequences.spec = replace(spec, shared_layer=0)
    sequences.qkv[0][:, spec.query_width :] = torch.nan
    assert_close(sequences.step((0, 0, 40))[1], expected)
    assert torch.equal(sequences.cache.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.parametrize("format", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("rows", "columns", "unused", "passed"), [(36, 14, 8, 8), (10, 70, 8, 0), (64, 32, 0, 0)]
)
def test_multiply_heads(backend, format, rows, columns, unused, passed):
    heads, weight = 3, torch.randn(3, round_up(rows, EXPERT_ROW_MULTIPLE), columns).bfloat16().float()
    weight[:, rows:] = torch.nan
    held = matrix(backend, FORMATS[format], weight.flatten(0, 1))
    for tokens in (1, 70):
        x, out = torch.randn(tokens, heads, columns + unused), output(tokens, heads * (rows + passed) + 5)
        expected, products = out.clone(), torch.einsum("thc,hrc->thr", x[..., :columns], weight[:, :rows])
        expected[:tokens, :-5] = torch.cat([products, x[..., columns:][..., :passed]], dim=2).flatten(1)
        space = scratch(backend.traits.heads_scratch_bytes(tokens, heads, rows + columns))
        backend.multiply_heads(ints(tokens), x.flatten(1), held, heads, rows, space, out[:, :-5])
        assert_close(out, expected, atol=1e-4, rtol=0)
