"""LoRA's products for a batch that mixes adapters."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.ops import ints, scratch


class Adapters:
    """What lies beyond an adapter's rank is NaN, and the result is some columns of wider rows."""

    def __init__(self, ranks, columns, rows, dtype):
        self.ranks, self.rows = ints(*ranks), rows
        self.down = (torch.randn(len(ranks), max(ranks), columns) * columns**-0.5).to(dtype)
        self.up = (torch.randn(len(ranks), max(ranks), rows) * max(ranks) ** -0.5).to(dtype)
        for down, up, rank in zip(self.down, self.up, ranks, strict=True):
            down[rank:] = up[rank:] = torch.nan

    def start(self, x):
        return torch.ones(len(x) + 2, self.rows + 8, dtype=x.dtype)

    def added(self, backend, adapters, x):
        out, space = self.start(x), scratch(backend.traits.low_rank_scratch_bytes(len(x), self.down.shape[1]))
        operands = self.ranks, self.down, self.up, space, out[: len(x), 3:-5]
        backend.add_low_rank(ints(len(adapters)), ints(*adapters, *[0] * len(x))[: len(x)], x, *operands)
        return out

    def expected(self, adapters, x):
        out = self.start(x).double()
        for token, adapter in enumerate(adapters):
            if adapter >= 0:
                down, up = (
                    matrix[adapter, : self.ranks[adapter]].double() for matrix in (self.down, self.up)
                )
                out[token, 3:-5] += x[token].double() @ down.T @ up
        return out.to(x.dtype)


MIXED = [2, 0, -1, 1, 3, 0, *[2] * 37, -1, *[0] * 21, 3]


@pytest.mark.parametrize(
    ("ranks", "columns", "rows", "dtype", "adapters"),
    [
        ((16, 0, 7, 1), 131, 70, torch.bfloat16, MIXED),
        ((16, 0, 7, 1), 64, 600, torch.float16, [3, -1, 0, 1, 0]),
        ((512, 33), 40, 9, torch.float32, [1, 0]),
        ((1,), 1100, 20, torch.float32, [0]),
        ((4,), 32, 32, torch.bfloat16, [-1, -1]),
    ],
)
def test_add_low_rank(backend, ranks, columns, rows, dtype, adapters):
    held, x = Adapters(ranks, columns, rows, dtype), torch.randn(len(adapters) + 1, columns)
    assert_close(held.added(backend, adapters, x), held.expected(adapters, x), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("dtype", "own"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("tokens", [3, len(MIXED)])
def test_activations_of_another_type(narrow, dtype, own, tokens):
    held, x = Adapters((16, 0, 7, 1), 96, 40, own), torch.randn(tokens, 96).to(dtype)
    assert_close(
        held.added(narrow, MIXED[:tokens], x), held.expected(MIXED[:tokens], x), atol=2e-2, rtol=1e-2
    )


def test_a_token_gets_the_same_bits_alone(repeatable):
    held, x = Adapters((16, 0, 7, 1), 300, 150, torch.bfloat16), torch.randn(len(MIXED), 300)
    together = held.added(repeatable, MIXED, x)
    for token in (0, 1, 4, 20, 42, 50):
        assert torch.equal(held.added(repeatable, [MIXED[token]], x[token, None])[0], together[token])


def test_a_token_that_is_not_finite_spoils_no_other(backend):
    held, x = Adapters((5, 3), 32, 32, torch.float32), torch.randn(40, 32)
    adapters, x[[1, 2]] = [0, 0, -1, *[1, 0] * 18, 0], torch.nan
    assert_close(held.added(backend, adapters, x), held.expected(adapters, x), equal_nan=True)
