"""Launches LoRA's products."""

import torch
from torch import Tensor

from xpu_llm.backends.triton.kernels import low_rank
from xpu_llm.backends.triton.launcher import Launcher, carve
from xpu_llm.backends.triton.tiles import LEAST_DOT_SIZE, covering
from xpu_llm.base.sizes import ceil_div

_LONE_TILE_RANKS = 2  # so that a single token has several programs


class LowRankOps(Launcher):
    def add_low_rank(
        self,
        count: Tensor,
        adapters: Tensor,
        x: Tensor,
        ranks: Tensor,
        down: Tensor,
        up: Tensor,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        tokens, most_rank = min(self.view.bound(count), len(x)), down.shape[1]
        (low,) = carve(scratch, (torch.float32, tokens * most_rank))
        # Few tokens are mostly of different requests, so each has programs of its own.
        in_tiles = self.tiles.matrix_unit and tokens > 2 * self.tiles.batch.tokens
        tile_tokens = LEAST_DOT_SIZE if in_tiles else 1

        def run(kernel: object, operands: tuple[Tensor, ...], rows: Tensor, tile_ranks: int) -> None:
            width = rows.shape[1]
            tile_columns = min(self.tiles.row // tile_ranks, covering(width, LEAST_DOT_SIZE))
            across = (
                ceil_div(most_rank, tile_ranks)
                if kernel is low_rank.project_down
                else ceil_div(width, tile_columns)
            )
            self._run(
                kernel,
                (ceil_div(tokens, tile_tokens), across),
                self.tiles.row_warps,
                (count, adapters, *operands),
                MOST_RANK=most_rank,
                WIDTH=width,
                STRIDE=rows.stride(0),
                PRECISION="tf32" if x.itemsize == 2 else "ieee",  # the first has a 16-bit float's digits
                TILE_TOKENS=tile_tokens,
                TILE_RANKS=tile_ranks,
                TILE_COLUMNS=tile_columns,
                MATRIX_UNIT=in_tiles,
            )

        run(low_rank.project_down, (x, ranks, down, low), x, LEAST_DOT_SIZE if in_tiles else _LONE_TILE_RANKS)
        run(low_rank.project_up, (low, ranks, up, out), out, LEAST_DOT_SIZE)
