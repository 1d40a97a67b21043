"""Mamba-2's two ops against the reference, which tests/models compares with transformers."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import REFERENCE, matrix, output, state_batch
from xpu_llm.backends.ops import NO_BLOCK
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.quant.formats import FORMATS

# Pieces and snapshots. The last step goes on from a snapshot, into another block.
STEPS = (
    ([(0, 0, 40, NO_BLOCK, 0), (1, 0, 1, NO_BLOCK, 1)], [(20, 3)]),
    ([(1, 1, 4, 1, 1), (0, 40, 41, 0, 0)], []),
    ([(0, 21, 41, 3, 2)], []),
)


def results(backend, spec, activation):
    torch.manual_seed(0)
    channels = spec.convolution_channels
    inputs, bias = torch.randn(2, 41, channels + spec.heads), torch.randn(channels)
    taps = matrix(backend, FORMATS["float32"], torch.randn(channels, spec.convolution_width) / 2)
    # From heads that forget nothing to those that forget everything.
    decay = torch.cat(
        [torch.linspace(-4, 5, spec.heads), torch.linspace(-3, 1, spec.heads), torch.randn(spec.heads)]
    )
    tails = torch.full((4, spec.convolution_width - 1, channels), torch.nan)
    states = torch.full((4, *spec.state_shape), torch.nan)
    for pieces, snapshots in STEPS:
        rows, batch = (
            torch.cat([inputs[s, start:end] for s, start, end, _, _ in pieces]),
            state_batch(pieces, snapshots),
        )
        convolved, out = output(len(rows), channels), output(len(rows), spec.value_width)
        backend.convolve(batch, rows[:, :channels], taps, tails, convolved, bias, activation)
        backend.selective_scan(batch, spec, convolved, rows[:, channels:], decay, states, out)
        yield convolved, out


@pytest.mark.parametrize(
    ("spec", "activation"), [(Mamba2(6, 70, 2, 12, 4), "silu"), (Mamba2(2, 64, 1, 128, 3), "identity")]
)
def test_sequences_go_on_from_their_states_and_from_snapshots(backend, spec, activation):
    assert_close(*(list(results(b, spec, activation)) for b in (backend, REFERENCE)), atol=1e-3, rtol=1e-4)
