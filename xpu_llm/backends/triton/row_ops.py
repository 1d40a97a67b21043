"""Launches the ops that treat each token's row by itself."""

from torch import Tensor

from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import rowwise
from xpu_llm.backends.triton.launcher import Constant, Launcher
from xpu_llm.backends.triton.tiles import covering
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.kind import Activation

_HEAD_TILE_COLUMNS = 64
_POOLED_TILE_TOKENS = 16


class RowOps(Launcher):
    def gather_rows(
        self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        operands = count, indices, x, out
        self._run_in_tiles(rowwise.gather_rows, operands, X_STRIDE=x.stride(0), ACCUMULATE=accumulate)

    def pool_rows(self, count: Tensor, starts: Tensor, ends: Tensor, x: Tensor, out: Tensor) -> None:
        tile = min(self.tiles.row // _POOLED_TILE_TOKENS, covering(width := x.shape[1]))
        self._run(
            rowwise.pool_rows,
            (self.view.bound(count), ceil_div(width, tile)),
            self.tiles.row_warps,
            (count, starts, ends, x, out),
            X_STRIDE=x.stride(0),
            WIDTH=width,
            TILE_TOKENS=_POOLED_TILE_TOKENS,
            TILE=tile,
        )

    def gather_columns(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.gather_columns, (count, indices, x, out))

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        tile = self.tiles.for_norm(width := len(weight))
        self._run(
            rowwise.norm,
            (self.view.bound(count), x.shape[1] // width),
            tile.warps,
            (count, x, weight, out),
            **_strides(x, out),
            EPSILON=epsilon,
            WIDTH=width,
            ACCUMULATE=accumulate,
            TILE=tile.columns,
        )

    def layer_norm(
        self, count: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        tile = self.tiles.for_norm(width := len(weight))
        self._run(
            rowwise.layer_norm,
            (self.view.bound(count),),
            tile.warps,
            (count, x, weight, bias, out),
            **_strides(x, out),
            EPSILON=epsilon,
            WIDTH=width,
            TILE=tile.columns,
        )

    def activate(self, count: Tensor, x: Tensor, activation: Activation, out: Tensor) -> None:
        self._run_in_tiles(rowwise.activate_rows, (count, x, out), **_strides(x, out), ACTIVATION=activation)

    def clamp(self, count: Tensor, x: Tensor, bounds: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.clamp, (count, x, bounds, out), **_strides(x, out))

    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        self._run_in_tiles(rowwise.gated_activation, (count, gate, up, out), **gating(gate, up, activation))

    def soft_cap(self, count: Tensor, logits: Tensor, cap: float) -> None:
        self._run_in_tiles(rowwise.soft_cap, (count, logits), CAP=cap)

    def add(self, count: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.add, (count, x, out))

    def scale(self, count: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.scale, (count, x, weight, out), WEIGHT_STEP=int(len(weight) > 1))

    def multiply_heads(
        self, count: Tensor, x: Tensor, weight: Matrix, heads: int, rows: int, scratch: Tensor, out: Tensor
    ) -> None:
        columns, width = min(_HEAD_TILE_COLUMNS, covering(weight.columns)), out.shape[1] // heads
        tile_rows = min(covering(width), 2 * self.tiles.row // columns)
        self._run(
            rowwise.multiply_heads,
            (self.view.bound(count), heads, ceil_div(width, tile_rows)),
            self.tiles.row_warps,
            (count, x, packing.planes(weight).values, out),
            HEADS=heads,
            ROWS=rows,
            HEAD_ROWS=weight.rows // heads,
            COLUMNS=weight.columns,
            X_WIDTH=x.shape[1] // heads,
            OUT_WIDTH=width,
            OUT_STRIDE=out.stride(0),
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=columns,
        )


def _strides(x: Tensor, out: Tensor) -> dict[str, Constant]:
    return {"X_STRIDE": x.stride(0), "OUT_STRIDE": out.stride(0)}


def gating(gate: Tensor, up: Tensor, activation: Activation) -> dict[str, Constant]:
    return {
        "GATE_STRIDE": gate.stride(0),
        "GATE_STEP": int(gate.shape[1] > 1),
        "UP_STRIDE": up.stride(0),
        "ACTIVATION": activation,
    }
