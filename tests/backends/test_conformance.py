"""Each op of each backend against the reference, or where there is one against torch's own op."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import (
    REFERENCE,
    UNTOUCHED,
    PagedSequences,
    attention_spec,
    every_format,
    ints,
    linear,
    matrix,
    output,
    poisoned_cache,
    scratch,
)
from xpu_llm.backends.ops import BlockCopies
from xpu_llm.memory.buffer import Buffer, Kind
from xpu_llm.quant.bit_planes import pack_codes
from xpu_llm.quant.codecs import codec, grouped_codec
from xpu_llm.quant.formats import FORMATS

every_width = pytest.mark.parametrize("width", [1, 7, 64, 100])


def exact_in_int8(tokens, columns):
    """Activations that rounding to 8 bits per group leaves as they are, so that tolerances can be tight."""
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, ::32] = 127
    return x * 2.0 ** torch.randint(-8, -5, (tokens, columns // 32 + 1)).repeat_interleave(32, 1)[:, :columns]


def test_allocation_is_zeroed_aligned_and_disjoint(backend):
    table = [Buffer("a", Kind.WEIGHTS, (3,)), Buffer("b", Kind.KV_CACHE, (2, 5), "bfloat16")]
    tensors = backend.allocate(table)
    tensors["a"].fill_(255)
    assert_close(tensors["b"], torch.zeros(2, 5, dtype=torch.bfloat16))
    assert tensors["b"].data_ptr() % backend.traits.alignment_bytes == 0


@every_format
def test_rows_packed_in_any_pieces_unpack_unchanged(backend, format):
    encoded = codec(format).quantize(torch.randn(150, 72))
    packed = matrix(backend, format, torch.zeros(150, 72))
    for first, last in ((5, 9), (0, 5), (9, 130), (130, 150)):
        backend.pack(packed, first, encoded[first:last])
    assert torch.equal(backend.unpack(packed), encoded)


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantizing_gives_the_codecs_bytes(backend, format, dtype):
    weight = torch.randn(9, 256) * torch.logspace(-6, 3, 9)[:, None]
    # Zeros, the largest size with both signs in either order, and halves between two codes.
    weight[0], weight[1, 3::32], weight[1, 20::32], weight[2] = 0, 5, -5, torch.arange(256) % 32 / 2 - 8
    weight[3], weight[4, :128] = -weight[1], torch.arange(128).index_fill(0, torch.arange(0, 128, 32), 254)
    for part in (weight.to(dtype), weight.to(dtype)[:, :72], weight.to(dtype)[:, 128:]):
        assert torch.equal(backend.quantize(format, part), codec(format).quantize(part))


@pytest.mark.parametrize("name", ["sym_int4", "sym_int8"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_quantizing_does_not_hide_what_is_not_finite(backend, name, poison):
    weight = torch.randn(1, 64).index_fill(1, torch.tensor([40]), poison)
    values = codec(FORMATS[name]).dequantize(backend.quantize(FORMATS[name], weight), 64)
    assert values.isfinite().view(2, 32).all(1).tolist() == [True, False]


@every_format
def test_embed(backend, format):
    weight, out = torch.randn(70, 72), output(4, 72)
    backend.embed(ints(4), ints(69, 0, 33, 33, 5), matrix(backend, format, weight), out, 1.5)
    rounded = codec(format).dequantize(codec(format).quantize(weight), 72)
    assert torch.equal(out[:4], 1.5 * rounded[[69, 0, 33, 33]])
    assert (out[4:] == UNTOUCHED).all()


def test_embed_leaves_the_tokens_of_other_slabs_alone(backend):
    weight, out = torch.randn(40, 72), output(5, 72)
    table = matrix(backend, FORMATS["float32"], weight)
    backend.embed(ints(5), ints(63, 64, 0, 103, 104), table, out, 1, 64)
    assert torch.equal(out[[1, 3]], weight[[0, 39]])
    backend.embed(ints(1), ints(7), table, out, 1, 64)
    assert (out[[0, 2, 4, 5]] == UNTOUCHED).all()


def test_every_float16_is_read_exactly(backend):
    weight = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16).view(1, -1)
    out = output(1, weight.shape[1])
    backend.embed(ints(1), ints(0), matrix(backend, FORMATS["float16"], weight), out)
    assert_close(out[:1], weight.float(), rtol=0, atol=0, equal_nan=True)


def test_gather_rows(backend):
    x, out = torch.randn(6, 9), output(2, 9)
    backend.gather_rows(ints(2), ints(5, 1, 0), x, out)
    assert torch.equal(out[:2], x[[5, 1]])
    assert (out[2:] == UNTOUCHED).all()


@pytest.mark.parametrize("width", [1, 100, 2500])
def test_gather_columns(backend, width):
    x, out, order = torch.randn(4, width), output(3, width), torch.randperm(width).int()
    backend.gather_columns(ints(3), order, x, out)
    assert torch.equal(out[:3], x[:3, order])
    assert (out[3:] == UNTOUCHED).all()


@every_width
def test_norm(backend, width):
    x, weight = torch.randn(5, width) * torch.tensor([[1], [1e3], [1e-3], [0], [1]]), torch.randn(width)
    ours, expected = x.clone(), x.clone()
    backend.norm(ints(4), ours, weight, 1e-5, ours)
    expected[:4] = x[:4] / (x[:4].square().mean(1, keepdim=True) + 1e-5).sqrt() * weight
    assert_close(ours, expected)


@every_width
def test_norm_of_stretches_within_wider_rows_added_to_others(backend, width):
    rows, weight = torch.randn(4, 3 * width + 5), torch.randn(width)
    x, out = rows[:, 2 : 2 + 3 * width], torch.randn(4, 3 * width + 1)
    expected = out.clone()
    expected[:3, 1:] += torch.nn.functional.rms_norm(
        x[:3].reshape(3, 3, width), [width], weight, 1e-5
    ).flatten(1)
    backend.norm(ints(3), x, weight, 1e-5, out[:, 1:], accumulate=True)
    assert_close(out, expected)


@every_width
@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("silu", torch.nn.SiLU()),
        ("gelu_tanh", torch.nn.GELU("tanh")),
        ("sigmoid", torch.nn.Sigmoid()),
        ("relu", torch.nn.ReLU()),
        ("identity", torch.nn.Identity()),
    ],
)
def test_gated_activation(backend, width, activation, function):
    gate, up = (torch.randn(4, 2 * width) * torch.tensor([[1], [3], [1e4], [0]])).chunk(2, dim=1)
    ours, expected = output(4, width), output(4, width)
    backend.gated_activation(ints(4), gate, up, activation, ours)
    expected[:4] = function(gate) * up
    assert_close(ours, expected)
    backend.gated_activation(ints(2), gate[:, -1:], ours, activation, ours)
    expected[:2] *= function(gate[:2, -1:])
    assert_close(ours, expected)


@every_width
def test_add(backend, width):
    x, out = torch.randn(5, width), torch.randn(5, width)
    expected = torch.cat([out[:4] + x[:4], out[4:]])
    backend.add(ints(4), x, out)
    assert_close(out, expected)


@every_width
def test_scale(backend, width):
    for weight in (torch.randn(1), torch.randn(width)):
        x = torch.randn(5, width)
        expected = torch.cat([x[:4] * weight, x[4:]])
        backend.scale(ints(4), x, weight, x)
        assert_close(x, expected)


@every_width
def test_soft_cap(backend, width):
    logits = torch.randn(5, width) * torch.tensor([[1e-3], [10], [1e6], [torch.nan], [1]])
    expected = torch.cat([30 * (logits[:4] / 30).tanh(), logits[4:]])
    backend.soft_cap(ints(4), logits, 30.0)
    assert_close(logits, expected, equal_nan=True)


@every_format
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (64, 128), (77, 100)])
def test_linear_for_every_tile_shape(backend, format, rows, columns):
    weight, bias = torch.randn(rows, columns), torch.randn(rows)
    ours, theirs = matrix(backend, format, weight), matrix(REFERENCE, format, weight)
    for tokens in (0, 1, 2, 3, 4, 5, 6, 7, 8, 17, 131):
        x = exact_in_int8(tokens, columns)
        extras = (bias, torch.randn(tokens, rows)) if tokens % 2 else ()
        # The CPU's products take nf4's levels to 14 bits.
        tolerance = 5e-3 if format.name == "nf4" else 1e-4
        expected = linear(REFERENCE, theirs, x, *extras)
        assert_close(linear(backend, ours, x, *extras), expected, atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize("format", ["sym_int4", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_linear_into_some_columns(backend, format, tokens):
    weight, x, bias = torch.randn(37, 64), exact_in_int8(tokens, 64), torch.randn(50)[5:42]
    ours, expected = output(tokens, 50), output(tokens, 50)
    expected[:, 5:42] = linear(REFERENCE, matrix(REFERENCE, FORMATS[format], weight), x, bias)
    space = scratch(backend.traits.linear_scratch_bytes(FORMATS[format], *x.shape))
    backend.linear(ints(tokens), x, matrix(backend, FORMATS[format], weight), bias, space, ours[:, 5:42])
    assert_close(ours, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("name", ["sym_int8", "asym_int4", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("tokens", [1, 20])
def test_linear_on_codes_and_scales_that_only_other_tools_write(backend, name, tokens):
    """-128, 8-bit floats of every size, and negative scales."""
    format, x = FORMATS[name], exact_in_int8(tokens, 256)
    coder = grouped_codec(format)
    usable = coder.levels.isfinite().nonzero()[:, 0].to(torch.uint8)
    codes = usable[torch.arange(32 * 256) % len(usable)].view(32, -1, format.group_size)
    header = (torch.randn(*codes.shape[:2], format.group_bytes // 2) / 64).half()
    encoded, packed = (
        coder.join(header, pack_codes(codes, format.bits)),
        matrix(backend, format, torch.zeros(32, 256)),
    )
    backend.pack(packed, 0, encoded)
    assert_close(
        linear(backend, packed, x)[:tokens], x @ coder.dequantize(encoded, 256).T, atol=1e-3, rtol=1e-4
    )


@every_format
def test_linear_on_ordinary_activations(backend, format):
    weight, x = torch.randn(64, 512), torch.randn(9, 512)
    expected = x @ codec(format).dequantize(codec(format).quantize(weight), 512).T
    error = (linear(backend, matrix(backend, format, weight), x)[:9] - expected).norm() / expected.norm()
    assert error < (0.007 if format.group_size else 1e-6)


@every_format
def test_linear_does_not_saturate_on_extreme_codes(backend, format):
    signs = torch.tensor([[1.0], [-1.0]])
    weight = torch.cat(
        [signs.expand(2, 64), (signs * torch.ones(64).index_fill(0, torch.tensor([0, 32]), -1))]
    )
    x = (signs * 127).expand(2, 64).contiguous()
    expected = linear(REFERENCE, matrix(REFERENCE, format, weight), x)
    assert_close(linear(backend, matrix(backend, format, weight), x), expected)


@every_format
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_linear_passes_on_what_is_not_finite_in_that_row_only(backend, format, poison):
    x = torch.randn(3, 64)
    x[1, 40] = poison
    out = linear(backend, matrix(backend, format, torch.randn(32, 64)), x)
    assert out[:3].isfinite().any(dim=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("spec", "block_size", "dtype"),
    [
        (attention_spec(2, 2, 64), 16, torch.float16),
        (attention_spec(7, 1, 32), 32, torch.bfloat16),
        (attention_spec(4, 2, 128), 48, torch.float32),
        (attention_spec(3, 1, 6), 16, torch.float32),
        (attention_spec(2, 1, 116), 8, torch.float16),
        (attention_spec(2, 2, 16), 1, torch.float32),
        (attention_spec(4, 2, 16, window=40), 16, torch.float32),
        (attention_spec(1, 1, 16, window=1), 5, torch.float32),
        (attention_spec(2, 1, 256, rope_width=64, output_gate=True), 16, torch.float32),
        (attention_spec(3, 3, 34, window=70, rope_width=2, scale_dim=9, score_cap=2.5), 32, torch.float32),
    ],
)
def test_rope_store_and_attention(backend, spec, block_size, dtype):
    ours, theirs = (PagedSequences(b, spec, [270, 19, 130], block_size, dtype) for b in (backend, REFERENCE))
    steps = [
        [(0, 0, 150), (1, 0, 1)],
        [(1, 1, 18), (0, 150, 269), (2, 0, 128)],
        [(0, 269, 270), (1, 18, 19), (2, 128, 129)],
        [(2, 129, 130)],
    ]
    for pieces in steps:
        assert_close(ours.step(*pieces), theirs.step(*pieces), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_to_nearest_even(backend, dtype):
    # A token that sees only itself returns its own value, as the cache holds it.
    ties = 1 + torch.finfo(dtype).eps * (torch.arange(12) + 0.5)
    values = torch.cat(
        [ties, torch.tensor([0, 65519, 65520, -1e30]), torch.randn(48) * torch.logspace(-9, 3, 48)]
    )
    sequences = PagedSequences(backend, attention_spec(1, 1, 64), [1], dtype=dtype)
    sequences.qkv[0][0, -64:] = values
    assert torch.equal(sequences.step((0, 0, 1))[1][0], values.to(dtype).float())


@pytest.mark.parametrize(
    ("block_size", "dtype"),
    [
        (16, torch.float16),
        (32, torch.float32),
        (5, torch.bfloat16),
        (24, torch.float16),
        (16, torch.int8),
        (5, torch.int8),
        (7, torch.float8_e4m3fn),
    ],
)
def test_blocks_that_were_copied_away_and_back_elsewhere_attend_the_same(backend, block_size, dtype):
    spec = attention_spec(4, 2, 20)
    moved, still = (PagedSequences(backend, spec, [100, 100], block_size, dtype) for _ in range(2))
    for sequences in (moved, still):
        sequences.step((0, 0, 99), (1, 0, 99))
    blocks = moved.tables[0].clone()
    count, swapped = ints(len(blocks)), torch.arange(len(blocks), dtype=torch.int32) + 1
    slots = backend.traits.cache_slots((len(blocks) + 1) * block_size)
    swap = poisoned_cache(spec, slots, dtype)
    backend.copy_blocks(BlockCopies(count, blocks, swapped), block_size, moved.cache, swap)
    moved.tables[0] = blocks.roll(1)
    backend.copy_blocks(BlockCopies(count, swapped, moved.tables[0]), block_size, swap, moved.cache)
    last = ((0, 99, 100), (1, 99, 100))
    assert torch.equal(moved.step(*last)[1], still.step(*last)[1])


def test_work_shows_as_progress(backend):
    weight = matrix(backend, FORMATS["sym_int4"], torch.randn(64, 64))
    before = backend.progress.value
    linear(backend, weight, torch.randn(2, 64))
    after_linear = backend.progress.value
    PagedSequences(backend, attention_spec(2, 1, 16), [20]).step((0, 0, 20))
    assert before < after_linear < backend.progress.value


def test_a_recording_reads_its_buffers_anew_at_each_replay(backend):
    count, x, normed, out = ints(0), torch.zeros(5, 8), torch.zeros(5, 8), output(5, 4)

    def ops():
        backend.norm(count, x, torch.ones(8), 1e-5, normed)
        backend.gated_activation(count, *normed.chunk(2, dim=1), "silu", out)

    replay = backend.record(ops)
    for rows in (2, 5):
        count[0] = rows
        x.normal_()
        replay()
        gate, up = torch.nn.functional.rms_norm(x[:rows], [8], eps=1e-5).chunk(2, dim=1)
        assert_close(out[:rows], torch.nn.functional.silu(gate) * up)
        assert (out[rows:] == UNTOUCHED).all()
