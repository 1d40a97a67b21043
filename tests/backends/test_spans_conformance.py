"""Attention whose tokens see all of their span: images in a decoder, encoders and vision towers."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from tests.support.ops import UNTOUCHED, PagedSequences, attention_spec


def tiled(*ends):
    return [range(start, end) for start, end in zip((0, *ends), ends, strict=False)]


# A spec, each sequence's length and spans, and the steps.
CASES = {
    "images among text": (
        attention_spec(4, 2, 16, window=20, has_spans=True),
        [(200, [range(5, 14), range(100, 170)]), (3, [])],
        [[(0, 0, 90), (1, 0, 2)], [(0, 90, 199), (1, 2, 3)], [(0, 199, 200)]],
    ),
    "images in chunks": (
        attention_spec(2, 1, 16, window=32, is_chunked=True, has_spans=True),
        [(70, [range(25, 40)])],
        [[(0, 0, 20)], [(0, 20, 45)], [(0, 45, 70)]],
    ),
    "packed passages": (
        attention_spec(3, 3, 32, has_spans=True),
        [(length, tiled(length)) for length in (37, 1, 131, 2)],
        [[(0, 0, 37), (1, 0, 1), (2, 0, 131), (3, 0, 2)]],
    ),
    "a whole image": (attention_spec(2, 2, 72, has_spans=True), [(150, tiled(150))], [[(0, 0, 150)]]),
    "windows of patches": (
        attention_spec(2, 2, 80, window=1, has_spans=True),
        [(280, tiled(64, 112, 176, 180, 244, 280))],
        [[(0, 0, 280)]],
    ),
}


def sequences_of(backend, name, block_size=16, dtype=torch.float32):
    spec, sequences, _ = CASES[name]
    lengths, spans = zip(*sequences, strict=True)
    return PagedSequences(backend, spec, lengths, block_size, dtype, spans)


def attended(spec, qkv, spans):
    """torch's own attention over a whole rotated sequence."""
    at = torch.arange(len(qkv))
    distance, window = at[:, None] - at, spec.window or len(qkv)
    is_near = at[:, None] // window == at // window if spec.is_chunked else distance < window
    visible = (distance >= 0) & is_near
    for span in spans:
        visible[span.start : span.stop, span.start : span.stop] = True
    parts = qkv.split([spec.query_width, spec.kv_width, spec.kv_width], dim=1)
    heads = (part.unflatten(1, (-1, spec.head_dim)).transpose(0, 1) for part in parts)
    return scaled_dot_product_attention(*heads, visible, enable_gqa=True).transpose(0, 1).flatten(1)


def assert_attends(sequences, name, tolerance):
    spec, described, steps = CASES[name]
    rotated, results = [[] for _ in described], [[] for _ in described]
    for step in steps:
        qkv, out = sequences.step(*step)
        assert (out[len(qkv) :] == torch.tensor(UNTOUCHED).to(out.dtype)).all()
        lengths = [end - start for _, start, end in step]
        for (index, _, _), own, mixed in zip(step, qkv.split(lengths), out[:-2].split(lengths), strict=True):
            rotated[index].append(own.float())
            results[index].append(mixed.float())
    for (_, spans), qkv, out in zip(described, rotated, results, strict=True):
        assert_close(torch.cat(out), attended(spec, torch.cat(qkv), spans), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("name", "block_size"), [*((name, 16) for name in CASES), ("images among text", 5)])
def test_spans(backend, name, block_size):
    assert_attends(sequences_of(backend, name, block_size), name, 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_spans_over_a_narrow_cache(backend, dtype):
    assert_attends(sequences_of(backend, "a whole image", dtype=dtype), "a whole image", 3e-2)


@pytest.mark.parametrize("name", ["a whole image", "windows of patches"])
def test_spans_over_a_cache_of_16_bit_integers(cpu, name):
    assert_attends(sequences_of(cpu, name, dtype=torch.int16), name, 3e-3)


def test_a_span_that_is_stored_already_may_attend_in_pieces(backend):
    sequences = sequences_of(backend, "a whole image")
    whole = sequences.step((0, 0, 150))[1]
    for start, end in [(0, 1), (1, 9), (60, 100)]:
        assert_close(sequences.step((0, start, end))[1][:-2], whole[start:end], atol=1e-5, rtol=0)


def test_only_a_layer_with_spans_reads_them(backend):
    given, spec = sequences_of(backend, "a whole image"), replace(CASES["a whole image"][0], has_spans=False)
    given.spec = spec
    qkv, out = given.step((0, 0, 40))
    assert_close(out[:-2], attended(spec, qkv, []), atol=1e-4, rtol=0)


def test_a_passage_gets_the_same_bits_alone(repeatable):
    together = sequences_of(repeatable, "packed passages").step(*CASES["packed passages"][2][0])[1]
    for index, first, length in [(0, 0, 37), (2, 38, 131), (3, 169, 2)]:
        alone = sequences_of(repeatable, "packed passages").step((index, 0, length))[1]
        assert torch.equal(alone[:length], together[first : first + length])
