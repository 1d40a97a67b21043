"""Launches the kernels that read a matrix: the embedding, and products with their preparation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import integers, prepare, weights
from xpu_llm.backends.triton.launcher import Constant, Launcher, carve
from xpu_llm.backends.triton.tiles import Matmul, covering, has_integer_levels
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.quant.formats import GROUP_SIZES


class Prepared(NamedTuple):
    """Where a product's input lies after kernels/prepare.py, as that takes it."""

    factors: Tensor | None
    steps: Tensor | None
    values: Tensor


class ProductOps(Launcher):
    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        tile = min(self.tiles.row, covering(table.columns, 32))
        grid = (self.view.bound(count), ceil_div(table.columns, tile))
        operands = (count, token_ids, *packing.planes(table), out)
        constants = _matrix_constants(table) | {
            "SCALE": float(scale),
            "FIRST_TOKEN": first,
            "TILE_COLUMNS": tile,
        }
        self._run(weights.embed, grid, self.tiles.row_warps, operands, **constants)

    def linear(
        self,
        count: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        scratch: Tensor,
        out: Tensor,
        accumulate: bool = False,
        is_prepared: bool = False,
    ) -> None:
        """If it `is_prepared`, the op before has left its input in the scratch."""
        tokens, prepared = min(self.view.bound(count), len(x)), self._linear_input(count, x, weight, scratch)
        if prepared is not None and not is_prepared:
            self._prepare(prepare.prepare, tokens, (count, x), weight, prepared)
        inputs = [x if prepared is None else prepared.values]
        if prepared is not None and prepared.steps is not None:
            inputs.append(prepared.steps)
            kernel, (tile, sizes) = integers.linear_integers, self._integer_sizes(weight)
        else:
            kind = self.tiles.kind_of_linear(tokens, weight.rows, self._takes_halves(weight, inputs[0]))
            kernel = weights.linear_few if kind is self.tiles.few else weights.linear_many
            tile, sizes = self._matmul_sizes(kind, weight, inputs[0], weight.rows)
        grid = ceil_div(tokens, tile.tokens), ceil_div(weight.rows, tile.rows)
        operands = count, *inputs, *packing.planes(weight), bias, out
        self._run(
            kernel, grid, tile.threads, operands, **sizes, OUT_STRIDE=out.stride(0), ACCUMULATE=accumulate
        )

    def _linear_input(self, count: Tensor, x: Tensor, weight: Matrix, scratch: Tensor) -> Prepared | None:
        """None if the product reads `x` itself."""
        tokens = min(self.view.bound(count), len(x))
        if not self.tiles.takes_integers(weight.format, tokens):
            return rotated_input(tokens, x.dtype, weight, scratch) if weight.format.is_rotated else None
        padded = _padded_columns(weight)
        codes, steps = carve(scratch, (torch.int16, tokens * padded), (torch.float32, tokens * padded // 8))
        return Prepared(weight.column_scales, steps, codes.view(tokens, padded))

    def _prepare(
        self,
        kernel: Any,
        rows: int,
        operands: tuple[Tensor, ...],
        weight: Matrix,
        prepared: Prepared,
        warps: int | None = None,
        **constants: Constant,
    ) -> None:
        format, padded, tile = weight.format, prepared.values.shape[1], self.tiles.preparing
        warps = warps or tile.warps
        columns = min(max(tile.columns * warps // tile.warps, GROUP_SIZES[-1]), covering(padded))
        self._run(
            kernel,
            (rows, ceil_div(padded, columns)),
            warps,
            (*operands, *prepared),
            WIDTH=weight.columns,
            PADDED=padded,
            STAGES=(format.group_size or 1).bit_length() - 1 if format.is_rotated else 0,
            PER_WORD=4 if format.bits == 8 else 8,
            TILE=columns,
            **constants,
        )

    def _integer_sizes(self, weight: Matrix) -> tuple[Matmul, dict[str, Any]]:
        format, padded = weight.format, _padded_columns(weight)
        tile = self.tiles.for_integers(format, weight.rows, padded)
        return tile, {
            "ROWS": weight.rows,
            "PADDED": padded,
            "BITS": format.bits,
            "GROUP_SIZE": format.group_size,
            "IS_ROTATED": format.is_rotated,
            "TILE_ROWS": tile.rows,
            "LANES": tile.columns,
        }

    def _matmul_sizes(
        self, kind: Matmul, weight: Matrix, x: Tensor, outputs: int, accumulators: int = 1
    ) -> tuple[Matmul, dict[str, Any]]:
        columns = _padded_columns(weight) if weight.format.is_rotated else weight.columns
        in_halves = self._takes_halves(weight, x)
        tile = self.tiles.fitted(kind, weight.format, outputs, columns, accumulators, in_halves)
        sizes = {"COLUMNS": columns, "TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
        if kind is not self.tiles.few:
            sizes |= {
                "TILE_TOKENS": tile.tokens,
                "MATRIX_UNIT": self.tiles.matrix_unit,
                "IN_HALVES": in_halves,
            }
        return tile, _matrix_constants(weight) | sizes

    def _takes_halves(self, weight: Matrix, x: Tensor) -> bool:
        return self.tiles.halves is not None and x.itemsize == 2 and has_integer_levels(weight.format)


def rotated_input(rows: int, dtype: torch.dtype, weight: Matrix, scratch: Tensor) -> Prepared:
    """In 16 bits whatever the activations' type, since the plan has no more room."""
    padded = _padded_columns(weight)
    (values,) = carve(scratch, (torch.bfloat16 if dtype == torch.bfloat16 else torch.float16, rows * padded))
    return Prepared(weight.column_scales, None, values.view(rows, padded))


def _padded_columns(weight: Matrix) -> int:
    return round_up(weight.columns, weight.format.group_size or 1)


def _matrix_constants(matrix: Matrix) -> dict[str, Any]:
    format = matrix.format
    return {
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
        "BITS": format.bits if format.group_size else 0,
        "GROUP_SIZE": format.group_size,
        "EXPONENT_BITS": 8 if format.has_byte_scales else format.exponent_bits,
        "LEVELS": packing.levels_constant(format),
        "SUPER_BLOCK": packing.super_block_constant(format),
    }
