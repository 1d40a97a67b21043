"""The convolution and the delta rule against the reference, which tests/models compares with transformers."""

import pytest
from torch.testing import assert_close

from tests.support.ops import REFERENCE, RecurrentSequences
from xpu_llm.backends.ops import NO_BLOCK
from xpu_llm.layers.gated_delta_net import GatedDeltaNet


@pytest.mark.parametrize(
    "spec",
    [GatedDeltaNet(1, 2, 128, 128, 4), GatedDeltaNet(2, 2, 5, 71, 2), GatedDeltaNet(1, 3, 24, 8, 6)],
)
def test_sequences_in_pieces_and_from_snapshots(backend, spec):
    ours, theirs = (RecurrentSequences(b, spec, [45, 6]) for b in (backend, REFERENCE))
    steps = [
        ([(0, 0, 37, NO_BLOCK, 3), (1, 0, 1, NO_BLOCK, 0)], [(0, 7), (19, 5), (37, 6)]),
        ([(1, 1, 3, 0, 0), (0, 37, 38, 3, 3), (0, 20, 22, 5, 1), (0, 20, 21, 5, 2)], [(0, 4)]),
        ([(0, 1, 3, 7, 5), (1, 3, 4, 0, 0), (1, 2, 6, 4, 4), (1, 1, 2, 6, 6), (0, 38, 39, 3, 3)], []),
        ([(0, 22, 23, 1, 1)], []),
        ([(1, 0, 2, NO_BLOCK, 3)], []),
    ]
    for pieces, snapshots in steps:
        assert_close(*(sequences.step(*pieces, snapshots=snapshots) for sequences in (ours, theirs)))
