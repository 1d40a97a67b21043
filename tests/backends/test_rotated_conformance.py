"""The rotated formats on every backend, beside a product with the Hadamard matrix written out."""

import pytest
import torch

from tests.support.ops import REFERENCE, UNTOUCHED, experts, ints, linear, matrix, output, scratch
from xpu_llm.layers.moe import ClampedSwiglu, MoE
from xpu_llm.quant.bit_planes import pack_codes, unpack_codes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import FORMATS

NAMES = [name for name, format in FORMATS.items() if format.is_rotated]
every_name = pytest.mark.parametrize("name", NAMES)


def sylvester(size):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return torch.tensor(signs) / size**0.5


def values(backend, weight):
    format = weight.format
    scales, packed = grouped_codec(format).split(backend.unpack(weight))
    codes = unpack_codes(packed, format.bits).long()
    steps = codes + codes % 2 * 2 ** (format.bits - 2)
    levels = steps - (2**format.bits - 1 + 2 ** (format.bits - 2)) / 2
    turned = (levels * scales.float()) @ sylvester(format.group_size)
    return turned.flatten(1)[:, : weight.columns] * weight.column_scales


def random_matrix(backend, name, rows, columns):
    return matrix(backend, FORMATS[name].at_width(columns), torch.randn(rows, columns) * columns**-0.5)


def assert_near(ours, exact, share=0.015):
    assert ((ours - exact).norm(dim=1) <= share * exact.norm(dim=1)).all()


@every_name
@pytest.mark.parametrize(("rows", "columns"), [(40, 640), (70, 192), (33, 40)])
def test_packing_keeps_the_bytes(backend, name, rows, columns):
    weight = random_matrix(backend, name, rows, columns)
    encoded = grouped_codec(weight.format).quantize(torch.randn(rows, columns))
    for first, last in ((5, rows), (0, 5)):
        backend.pack(weight, first, encoded[first:last])
    assert torch.equal(backend.unpack(weight), encoded)
    assert_near(backend.expand(weight, slice(3, rows)), values(backend, weight)[3:], 1e-5)


@every_name
@pytest.mark.parametrize(("rows", "columns"), [(40, 640), (70, 192), (33, 40)])
@pytest.mark.parametrize("tokens", [1, 2, 5, 19])
def test_linear(backend, name, rows, columns, tokens):
    weight, x = random_matrix(backend, name, rows, columns), torch.randn(tokens, columns)
    bias, residual = torch.randn(rows) / 2, torch.randn(tokens, rows) / 2
    out = linear(backend, weight, x, bias, residual)
    assert_near(out[:tokens], x @ values(backend, weight).T + bias + residual)
    assert (out[tokens:] == UNTOUCHED).all()


def test_linear_into_some_columns_for_fewer_tokens_than_its_buffers_hold(backend):
    weight, x, out = random_matrix(backend, "rot4", 40, 256), torch.randn(9, 256), output(7, 100)
    space = scratch(backend.traits.linear_scratch_bytes(weight.format, *x.shape))
    backend.linear(ints(3), x, weight, None, space, out[:, 32:72])
    assert_near(out[:3, 32:72], x[:3] @ values(backend, weight).T)
    out[:3, 32:72] = UNTOUCHED
    assert (out == UNTOUCHED).all()


@every_name
@pytest.mark.parametrize("tokens", [1, 18])
@pytest.mark.parametrize("sign", [1, -1])
def test_linear_does_not_saturate_on_extreme_codes(backend, name, tokens, sign):
    weight = random_matrix(backend, name, 32, 256)
    codec, bits = grouped_codec(weight.format), weight.format.bits
    codes = torch.full((32, 2, 128), 2**bits - 1, dtype=torch.uint8)
    backend.pack(weight, 0, codec.join(torch.full((32, 2, 1), 0.01).half(), pack_codes(codes, bits)))
    x = torch.zeros(tokens, 256)
    x[:, ::128] = sign  # which the transform spreads evenly
    x /= weight.column_scales
    assert_near(linear(backend, weight, x)[:tokens], x @ values(backend, weight).T)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_in_its_row(backend, poison):
    weight, x = random_matrix(backend, "rot4", 40, 256), torch.randn(3, 256)
    x[1, 130], x[2] = poison, 0
    out = linear(backend, weight, x)
    assert (out[0].isfinite().all(), out[1].isfinite().any(), out[2].any()) == (True, False, False)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("rot4", MoE(5, 5, 2, 192)),
        ("rot3", MoE(6, 3, 2, 40, first_held=2, is_gated=False)),
        ("rot5", MoE(4, 4, 2, 128, bias=True, swiglu=ClampedSwiglu(1.7, 7))),
        ("rot6", MoE(4, 4, 1, 128, weighs_inputs=True)),
    ],
)
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts(backend, name, spec, tokens):
    x, scores = torch.randn(tokens, 256), torch.randn(tokens, spec.count)
    scores[0, spec.first_held + 1] = 4
    ours, theirs = (experts(b, spec, FORMATS[name], x, scores)[:tokens] - 1 for b in (backend, REFERENCE))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@every_name
@pytest.mark.parametrize("columns", [40, 704, 1152])
def test_a_token_gets_the_same_bits_in_any_batch(cpu, name, columns):
    weight = random_matrix(cpu, name, 72, columns)
    whole = linear(cpu, weight, x := torch.randn(261, columns))  # more than a slab
    for tokens in (1, 2, 3, 4, 7, 9, 13, 16, 17, 35):
        assert torch.equal(linear(cpu, weight, x[-tokens:])[:tokens], whole[261 - tokens : 261])
