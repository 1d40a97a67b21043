"""The formats that only other tools make, on every backend, beside the gguf package's values."""

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.backends.test_conformance import exact_in_int8
from tests.support.gguf_files import Type, quantized
from tests.support.ops import REFERENCE, UNTOUCHED, experts, ints, linear, output
from xpu_llm.backends.ops import Matrix
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.gguf.blocks import blocks_as
from xpu_llm.quant.gguf.types import TYPES
from xpu_llm.quant.stored_formats import SUPER_BLOCK_FORMATS, nvfp4

ROWS = 40
every_type = pytest.mark.parametrize(
    "name", [*SUPER_BLOCK_FORMATS, "MXFP4", "nvfp4", "nvfp4 in small groups"]
)


def stored(backend, name):
    """A matrix, its canonical bytes and its values. tests/quantized has NVFP4's beside its library's."""
    if name.startswith("nvfp4"):
        format, columns = nvfp4(32 if "small" in name else 256), 592
        encoded = codec(format).random(ROWS, columns, 0.1)
        truth = codec(format).dequantize(encoded, columns)
    else:
        type = TYPES[Type[name]]
        format, columns = type.scheme.format, 768 if type.block_columns == 256 else 608
        blocks = quantized(np.random.default_rng(1).normal(0, 0.05, (ROWS, columns)).astype("f"), Type[name])
        encoded = blocks_as(format, type, torch.from_numpy(blocks))
        truth = torch.from_numpy(gguf.dequantize(blocks, Type[name]))
    storage = torch.zeros(backend.traits.matrix_bytes(format, ROWS, columns), dtype=torch.uint8)
    matrix = Matrix(storage, format, ROWS, columns)
    for first, last in ((5, ROWS), (0, 5)):
        backend.pack(matrix, first, encoded[first:last])
    return matrix, encoded, truth


@every_type
def test_values_are_exact(backend, name):
    (matrix, encoded, truth), rows = stored(backend, name), [39, 0, 17, 30]
    assert torch.equal(backend.unpack(matrix), encoded)
    assert torch.equal(backend.expand(matrix, slice(3, ROWS)), truth[3:])
    backend.embed(ints(4), ints(*rows, 5), matrix, out := output(4, matrix.columns))
    assert torch.equal(out[:4], truth[rows])
    assert (out[4:] == UNTOUCHED).all()


@every_type
@pytest.mark.parametrize("tokens", [1, 15])
def test_linear(backend, name, tokens):
    matrix, _, truth = stored(backend, name)
    x, bias = exact_in_int8(tokens, matrix.columns), torch.randn(ROWS)
    assert_close(linear(backend, matrix, x, bias)[:tokens], x @ truth.T + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["Q2_K", "IQ3_S"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_experts(backend, name, tokens):
    spec, x, scores = MoE(3, 3, 2, 256), torch.randn(tokens, 256), torch.randn(tokens, 3)
    ours, theirs = (
        experts(b, spec, SUPER_BLOCK_FORMATS[name], x, scores)[:tokens] - 1 for b in (backend, REFERENCE)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@every_type
def test_a_token_gets_the_same_bits_in_any_batch(cpu, name):
    matrix, _, _ = stored(cpu, name)
    whole = linear(cpu, matrix, x := torch.randn(261, matrix.columns))  # more than a slab
    for tokens in (1, 2, 3, 7):
        assert torch.equal(linear(cpu, matrix, x[-tokens:])[:tokens], whole[261 - tokens : 261])
