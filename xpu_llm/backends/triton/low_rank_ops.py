"""Launches LoRA's products."""

import torch
from torch import Tensor

from xpu_llm.backends.triton.kernels import low_rank
from xpu_llm.backends.triton.launcher import Constant, Launcher, carve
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
        tiles, warps = ceil_div(tokens, tile_tokens), self.tiles.row_warps
        shared: dict[str, Constant] = {
            "MOST_RANK": most_rank,
            "PRECISION": "tf32" if x.itemsize == 2 else "ieee",  # the first has a 16-bit float's digits
            "TILE_TOKENS": tile_tokens,
            "MATRIX_UNIT": in_tiles,
        }

        own = self._tiling(x, LEAST_DOT_SIZE if in_tiles else _LONE_TILE_RANKS)
        grid = tiles, ceil_div(most_rank, own["TILE_RANKS"])
        self._run(low_rank.project_down, grid, warps, (count, adapters, x, ranks, down, low), **shared, **own)
        own = self._tiling(out, LEAST_DOT_SIZE)
        grid = tiles, ceil_div(out.shape[1], own["TILE_COLUMNS"])
        self._run(low_rank.project_up, grid, warps, (count, adapters, low, ranks, up, out), **shared, **own)

    def _tiling(self, rows: Tensor, ranks: int) -> dict[str, int]:
        columns = min(self.tiles.row // ranks, covering(rows.shape[1], LEAST_DOT_SIZE))
        return {
            "WIDTH": rows.shape[1],
            "STRIDE": rows.stride(0),
            "TILE_RANKS": ranks,
            "TILE_COLUMNS": columns,
        }
