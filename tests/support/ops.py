"""Operands for calling ops directly."""

from ctypes import c_int64
from dataclasses import fields

import pytest
import torch

from xpu_llm.backends.ops import NO_BLOCK, Batch, Matrix, SamplingRows, StateBatch
from xpu_llm.backends.reference.backend import ReferenceBackend
from xpu_llm.base.run import Limits
from xpu_llm.base.sampling import Sampling
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import scale_elements
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import EXPERT_ROW_MULTIPLE
from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES, MXFP4
from xpu_llm.quant.stored_formats import SUPER_BLOCK_FORMATS, nvfp4

THREADS = 3  # so that tasks divide unevenly
REFERENCE = ReferenceBackend(THREADS, c_int64())
UNTOUCHED = 777.0

# Each format as it comes, and other group sizes once for each family of kernels.
_QUICK = {
    *FORMATS.values(),
    MXFP4,
    *(FORMATS[n].in_groups_of(s) for n, s in [("asym_int5", 128), ("nf3", 32), ("fp8_e4m3", 128)]),
}
every_format = pytest.mark.parametrize(
    "format",
    [
        pytest.param(
            format,
            id=f"{format.name}-{format.group_size}",
            marks=[] if format in _QUICK else [pytest.mark.slow],
        )
        for format in dict.fromkeys(
            f.in_groups_of(size) for f in (*FORMATS.values(), MXFP4) for size in GROUP_SIZES
        )
        if not format.is_rotated
    ],
)
STORED_FORMATS = [*SUPER_BLOCK_FORMATS.values(), nvfp4(), nvfp4(32)]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def output(rows, width):
    """With two spare rows, which an op must leave alone."""
    return torch.full((rows + 2, width), UNTOUCHED)


def scratch(size):
    return torch.full((size,), 0xFF, dtype=torch.uint8)  # NaN as floats, so that stale reads show


def matrix(backend, format, weight, scale_rows=1):
    rows, columns = weight.shape
    scales = None
    if format.is_rotated:  # of either sign, and of unlike sizes
        draws = torch.randn(2, scale_rows, columns, generator=torch.Generator().manual_seed(columns))
        scales = draws[0].sign() * (draws[1] / 2).exp()
    storage = torch.zeros(backend.traits.matrix_bytes(format, rows, columns), dtype=torch.uint8)
    packed = Matrix(storage, format, rows, columns, scales)
    if format.super_block:  # random, of a like size
        encoded = codec(format).random(rows, columns, 2 * columns**-0.5, torch.Generator().manual_seed(rows))
    else:
        encoded = codec(format).quantize(weight)
    backend.pack(packed, 0, encoded)
    return packed


def linear(backend, weight, x, bias=None, residual=None):
    out = output(len(x), weight.rows)
    if residual is not None:
        out[: len(x)] = residual
    space = scratch(backend.traits.linear_scratch_bytes(weight.format, *x.shape))
    backend.linear(ints(len(x)), x, weight, bias, space, out, accumulate=residual is not None)
    return out


def attention_spec(query_heads, kv_heads, head_dim, window=None, rope_width=None, rope=None, **others):
    own = Rope(rope_width or head_dim, 10_000, **rope or {})
    return Attention(query_heads, kv_heads, head_dim, own, window, **others)


def poisoned_cache(spec, slots, dtype):
    """All bits are set, which is NaN in every float type and in int8's scales."""
    width = spec.head_dim + scale_elements(str(dtype).removeprefix("torch."))
    return torch.full(
        (spec.planes, spec.kv_heads, slots, width * dtype.itemsize), 0xFF, dtype=torch.uint8
    ).view(dtype)


class PagedSequences:
    """Random sequences in shuffled blocks, in a cache that is full of NaN to begin with."""

    def __init__(self, backend, spec, lengths, block_size=16, dtype=torch.float32, spans=None):
        """`spans` has some ranges of positions for each sequence."""
        generator = torch.Generator().manual_seed(0)
        self.spans = [torch.arange(length).int().unsqueeze(1).repeat(1, 2) for length in lengths]
        for table, own in zip(self.spans, spans or (), strict=False):
            for span in own:
                table[span] = ints(span[0], span[-1])
        self.backend, self.spec, self.block_size = backend, spec, block_size
        self.qkv = [torch.randn(length, spec.qkv_width, generator=generator) for length in lengths]
        angles = 6 * torch.rand(max(lengths), spec.rope.width // 2, generator=generator)
        self.cos_sin = torch.cat([angles.cos(), angles.sin(), 1 + angles / 6], dim=1)[
            :, : spec.rope.table_width
        ].contiguous()
        self.sinks = 2 * torch.randn(spec.query_heads, generator=generator) if spec.has_sinks else None
        blocks = len(lengths) * ceil_div(max(lengths), block_size)
        self.tables = torch.randperm(blocks, generator=generator).int().view(len(lengths), -1)
        self.unused_block = blocks  # stands for those that have left a window
        slots = backend.traits.cache_slots((blocks + 1) * block_size)
        self.cache = poisoned_cache(spec, slots, dtype)
        self.limits = Limits(THREADS, max(lengths), sum(lengths), len(lengths), block_size, blocks)

    def step(self, *pieces, attends=True):
        """Each piece is (sequence, start, end). Returns the rotated qkv and the attention output."""
        rows = [(sequence, position) for sequence, start, end in pieces for position in range(start, end)]
        size = self.block_size
        batch = Batch(
            token_count=ints(len(rows)),
            positions=ints(*(position for _, position in rows)),
            slots=ints(*(self.tables[s, p // size] * size + p % size for s, p in rows)),
            sequence_count=ints(len(pieces)),
            query_starts=ints(0, *(end - start for _, start, end in pieces)).cumsum(0).int(),
            block_tables=self.tables[[sequence for sequence, _, _ in pieces]],
            spans=torch.cat([self.spans[sequence][start:end] for sequence, start, end in pieces]),
        )
        for table, (sequence, start, _) in zip(batch.block_tables, pieces, strict=True):
            oldest = min(max(0, start + 1 - (self.spec.window or start + 1)), self.spans[sequence][start, 0])
            table[: oldest // size] = self.unused_block
        qkv = torch.cat([self.qkv[sequence][start:end] for sequence, start, end in pieces])
        out = output(len(rows), self.spec.query_width).to(qkv.dtype)
        space = scratch(self.backend.traits.attention_scratch_bytes(self.spec, self.limits))
        self.backend.rope_store(batch, self.spec, self.cos_sin, qkv, self.cache)
        if attends:
            self.backend.attention(batch, self.spec, size, qkv, self.cache, space, out, self.sinks)
        return qkv, out


def experts(backend, spec, format, x, scores, activation="silu"):
    """Adds to ones. The weights depend on the shapes alone, and the unused rows are NaN."""
    generator, hidden = torch.Generator().manual_seed(0), x.shape[1]

    def stacked(rows, columns, scale_rows=1):
        weight = torch.randn(spec.held, round_up(rows, EXPERT_ROW_MULTIPLE), columns, generator=generator)
        weight[:, rows:] = torch.nan
        return matrix(backend, format.at_width(columns), weight.flatten(0, 1) * columns**-0.5, scale_rows)

    out = output(len(x), hidden).to(x.dtype)
    out[: len(x)] = 1
    space = scratch(backend.traits.experts_scratch_bytes(spec, hidden, len(x), x.itemsize))
    weights = stacked((1 + spec.is_gated) * spec.width, hidden), stacked(hidden, spec.width, spec.held)
    biases = [torch.randn(weight.rows, generator=generator) for weight in weights if spec.bias]
    backend.experts(ints(len(x)), x, scores, spec, activation, *weights, space, out, *biases)
    return out


def state_batch(pieces, snapshots):
    starts = ints(0, *(end - start for _, start, end, _, _ in pieces)).cumsum(0).int()
    return StateBatch(
        token_count=starts[-1:].clone(),
        sequence_count=ints(len(pieces)),
        query_starts=starts,
        sources=ints(*(piece[3] for piece in pieces)),
        targets=ints(*(piece[4] for piece in pieces)),
        snapshots=ints(*(dict(snapshots).get(token, NO_BLOCK) for token in range(starts[-1]))),
    )


class RecurrentSequences:
    """Random sequences, and eight blocks of states that are full of NaN to begin with."""

    def __init__(self, backend, spec, lengths):
        generator, channels = torch.Generator().manual_seed(0), spec.convolution_channels
        self.backend, self.spec = backend, spec
        self.inputs = [torch.randn(n, channels + 2 * spec.value_heads, generator=generator) for n in lengths]
        taps = torch.randn(channels, spec.convolution_width, generator=generator)
        self.taps = matrix(backend, FORMATS["float32"], taps)
        # From heads that forget nothing to those that forget everything.
        self.decay = torch.cat(
            [torch.linspace(-4, 5, spec.value_heads), torch.linspace(-7, 1, spec.value_heads)]
        )
        self.tails = torch.full((8, spec.convolution_width - 1, channels), torch.nan)
        self.states = torch.full((8, spec.value_heads, spec.key_dim, spec.value_dim), torch.nan)

    def step(self, *pieces, snapshots=()):
        """Each piece is (sequence, start, end, source, target), and each snapshot (step's token, block)."""
        rows = torch.cat([self.inputs[sequence][start:end] for sequence, start, end, _, _ in pieces])
        batch = state_batch(pieces, snapshots)
        channels = self.spec.convolution_channels
        qkv, out = output(len(rows), channels), output(len(rows), self.spec.value_width)
        self.backend.convolve(batch, rows[:, :channels], self.taps, self.tails, qkv)
        rates = rows[:, channels:].clone(memory_format=torch.contiguous_format)
        self.backend.delta_rule(batch, self.spec, qkv, rates, self.decay, self.states, out)
        return qkv, out


def sample(
    backend, logits, uniform, history=(), prompt_length=0, given_token=-1, bias=None, allowed=None, **settings
):
    """One token for each row of logits, each with its own uniform number and its own row of `allowed`."""
    count, vocab_size = logits.shape
    bias = bias or {}
    bits = torch.zeros(count, round_up(vocab_size, 32), dtype=torch.int32)
    if allowed is not None:
        bits[:, :vocab_size] = allowed
    values = vars(Sampling(**settings)) | {
        "history_length": len(history),
        "prompt_length": prompt_length,
        "given_token": given_token,
        "bias_count": len(bias),
        "has_mask": allowed is not None,
    }
    whole = ("top_k", "history_length", "prompt_length", "given_token", "bias_count", "has_mask")
    columns = {
        field.name: torch.full(
            (count,), values[field.name], dtype=torch.int32 if field.name in whole else torch.float32
        )
        for field in fields(SamplingRows)
        if field.name in values
    }
    rows = SamplingRows(
        uniform=uniform,
        history=ints(*history, 0).repeat(count, 1),
        bias_tokens=ints(*bias, 0).repeat(count, 1),
        bias_values=torch.tensor([*bias.values(), 0.0]).repeat(count, 1),
        mask=(bits.view(count, -1, 32) << torch.arange(32, dtype=torch.int32)).sum(2, dtype=torch.int32),
        **columns,
    )
    out = torch.zeros(count, dtype=torch.int32)
    space = scratch(backend.traits.sample_scratch_bytes(vocab_size, Limits(THREADS, 1, count, count, 1, 1)))
    backend.sample(ints(count), logits, rows, space, out)
    return out
