"""Binds the op interface to the kernels. A subclass says how a kernel starts."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.interface import Batch, Matrix, Ops, SamplingRows, Scores
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import attention, rowwise, sampling, weights
from xpu_llm.backends.triton.tiles import AttentionTile, Tiles
from xpu_llm.spec.backends import TritonTraits
from xpu_llm.spec.formats import WeightFormat
from xpu_llm.spec.model import Attention
from xpu_llm.spec.sizes import ceil_div

_LEAST_DOT_SIZE = 16
_MOST_PROGRAMS_ACROSS = 65535  # CUDA's bound on a grid's second and third axes
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    warps: int
    operands: tuple[Tensor | int | None, ...]
    constants: dict[str, int | float | None]


def _covering(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, as a tile's side must be."""
    return max(least, 1 << (size - 1).bit_length())


class TritonOps(Ops):
    tiles: Tiles

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abstractmethod
    def bound(self, count: Tensor) -> int:
        """At least the value that a count will have on the device. It sizes grids and picks kernels."""

    def embed(self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor) -> None:
        tile = min(self.tiles.row, _covering(table.columns, 32))
        grid = (self.bound(count), ceil_div(table.columns, tile))
        operands = (count, token_ids, *packing.planes(table), out)
        self._run(weights.embed, grid, self.tiles.row_warps, operands, **_shape(table), TILE_COLUMNS=tile)

    def gather_rows(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.gather_rows, (count, indices, x, out))

    def norm(self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        width = x.shape[1]
        sizes = {"WIDTH": width, "TILE": min(self.tiles.row, _covering(width))}
        grid, operands = (self.bound(count),), (count, x, weight, out)
        self._run(rowwise.norm, grid, self.tiles.row_warps, operands, EPSILON=epsilon, **sizes)

    def linear(
        self,
        count: Tensor,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        scratch: Tensor,
        out: Tensor,
        accumulate: bool = False,
    ) -> None:
        tiles, tokens, constants = self.tiles, self.bound(count), _shape(weight)
        if tokens <= tiles.few.tokens or not tiles.matrix_unit:
            kernel, tile, token_tiles = weights.linear_few, tiles.few, tokens
            columns = tile.columns * (4 if constants["BITS"] == 8 else 8)
        else:
            kernel, tile = (
                weights.linear_many,
                tiles.batch if tokens <= 2 * tiles.batch.tokens else tiles.prompt,
            )
            columns, token_tiles = tile.columns, ceil_div(tokens, tile.tokens)
            constants["TILE_TOKENS"] = tile.tokens
        rows = min(tile.rows, _covering(weight.rows, _LEAST_DOT_SIZE))
        if kernel is weights.linear_few and not constants["BITS"]:
            rows = max(1, rows // 4)  # a lane's floats take four times the registers of its word
        elif kernel is weights.linear_few and _unpacks_in_steps(weight.format):
            rows = max(1, rows // tiles.unpacking_registers)
        rows = max(rows, _covering(ceil_div(weight.rows, _MOST_PROGRAMS_ACROSS)))
        self._run(
            kernel,
            (token_tiles, ceil_div(weight.rows, rows)),
            tile.warps,
            (count, x, *packing.planes(weight), bias, out),
            **constants,
            ACCUMULATE=accumulate,
            TILE_ROWS=rows,
            TILE_COLUMNS=min(columns, _covering(weight.columns, 32)),
        )

    def gated_activation(self, count: Tensor, gate_up: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.gated_activation, (count, gate_up, out))

    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        heads, pairs = spec.query_heads + 2 * spec.kv_heads, _covering(spec.head_dim // 2)
        tile_heads = min(_covering(heads), max(1, self.tiles.row // (2 * pairs)))
        self._run(
            rowwise.rope_store,
            (self.bound(batch.token_count), ceil_div(heads, tile_heads)),
            self.tiles.row_warps,
            (batch.token_count, batch.positions, batch.slots, cos_sin, qkv, cache),
            **_heads(spec, cache),
            TILE_HEADS=tile_heads,
            TILE_PAIRS=pairs,
        )

    def attention(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        if (tokens := self.bound(batch.token_count)) > 1:
            tile, queries = self.tiles.prompt_attention, tokens * spec.query_heads // spec.kv_heads
            grid = (queries // tile.queries + self._sequences(batch), spec.kv_heads)
            constants = _attention_constants(batch, spec, block_size, cache, tile)
            self._run(
                attention.attend_prompts, grid, tile.warps, (*_paging(batch), qkv, cache, out), **constants
            )
        self.attend_decoding(batch, spec, block_size, qkv, cache, scratch, out)

    def attend_decoding(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
    ) -> None:
        """The part of `attention` for sequences with one new token."""
        tile, most_parts = self.tiles.decoding_attention, TritonTraits.context_parts
        sequences, group = self._sequences(batch), spec.query_heads // spec.kv_heads
        constants = _attention_constants(batch, spec, block_size, cache, tile)
        head_tiles = spec.kv_heads * ceil_div(group, tile.queries)
        part_count = min(most_parts, ceil_div(self.tiles.busy_programs, max(1, sequences) * head_tiles))
        parts = _view(scratch, torch.float32, sequences * spec.query_heads * part_count * (spec.head_dim + 2))
        self._run(
            attention.attend_parts,
            (head_tiles, part_count, sequences),
            tile.warps,
            (*_paging(batch), qkv, cache, parts, part_count),
            **constants,
        )
        self._run(
            attention.join_parts,
            (spec.query_heads, sequences),
            self.tiles.row_warps,
            (batch.sequence_count, batch.query_starts, parts, out, part_count),
            QUERY_HEADS=spec.query_heads,
            DIM=spec.head_dim,
            TILE_PARTS=most_parts,
            TILE_DIM=constants["TILE_DIM"],
        )

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        bound, sizes, warps = (
            min(self.bound(count), len(logits)),
            self._logit_sizes(logits),
            self.tiles.logit_warps,
        )
        marks = _view(scratch, torch.int32, bound * logits.shape[1])
        grid = (bound, ceil_div(logits.shape[1], sizes["TILE"]))
        self._run(sampling.clear_marks, grid, warps, (count, rows.history_length, marks), **sizes)
        history = (count, rows.history, rows.history_length, rows.prompt_length, marks)
        self._run(sampling.mark_history, (bound,), warps, history, CAPACITY=rows.history.shape[1], **sizes)
        settings = (rows.temperature, rows.top_k, rows.top_p, rows.min_p, rows.uniform)
        penalties = (
            rows.repetition_penalty,
            rows.presence_penalty,
            rows.frequency_penalty,
            rows.history_length,
        )
        operands = (count, logits, marks, *settings, *penalties, rows.given_token, out)
        self._run(sampling.sample, (bound,), warps, operands, **sizes, SEARCH_BITS=self.tiles.search_bits)

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, scores: Scores) -> None:
        self._run(
            sampling.log_probabilities,
            (self.bound(count),),
            self.tiles.logit_warps,
            (count, logits, tokens, scores.alternatives, scores.chosen, scores.top_tokens, scores.top_values),
            **self._logit_sizes(logits),
            MOST_ALTERNATIVES=scores.top_tokens.shape[1],
        )

    def _sequences(self, batch: Batch) -> int:
        return min(self.bound(batch.sequence_count), len(batch.block_tables))

    def _logit_sizes(self, logits: Tensor) -> dict[str, int]:
        return {"VOCABULARY": logits.shape[1], "TILE": min(self.tiles.logits, _covering(logits.shape[1]))}

    def _run_in_tiles(self, kernel: Any, operands: tuple[Tensor, ...]) -> None:
        """A program for each tile of each row. The count is the first operand, and the output the last."""
        width = operands[-1].shape[1]
        tile = min(self.tiles.row, _covering(width))
        grid = (self.bound(operands[0]), ceil_div(width, tile))
        self._run(kernel, grid, self.tiles.row_warps, operands, WIDTH=width, TILE=tile)

    def _run(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        warps: int,
        operands: tuple[Tensor | int | None, ...],
        **constants: int | float | None,
    ) -> None:
        if all(grid):
            self.launch(Launch(kernel, grid, warps, operands, constants))


def _unpacks_in_steps(format: WeightFormat) -> bool:
    return format.bits not in (4, 8) or format.has_minimum or bool(format.levels)


def _shape(matrix: Matrix) -> dict[str, Any]:
    format = matrix.format
    return {
        "ROWS": matrix.rows,
        "COLUMNS": matrix.columns,
        "BITS": format.bits if format.group_size else 0,
        "GROUP_SIZE": format.group_size,
        "EXPONENT_BITS": format.exponent_bits,
        "LEVELS": packing.levels_constant(format),
    }


def _heads(spec: Attention, cache: Tensor) -> dict[str, int]:
    return {
        "QUERY_HEADS": spec.query_heads,
        "KV_HEADS": spec.kv_heads,
        "DIM": spec.head_dim,
        "SLOTS": cache.shape[2],
    }


def _paging(batch: Batch) -> tuple[Tensor, ...]:
    return batch.sequence_count, batch.query_starts, batch.positions, batch.block_tables


def _attention_constants(
    batch: Batch, spec: Attention, block_size: int, cache: Tensor, tile: AttentionTile
) -> dict[str, Any]:
    dim = _covering(spec.head_dim, _LEAST_DOT_SIZE)
    return _heads(spec, cache) | {
        "BLOCK_SIZE": block_size,
        "TABLE_WIDTH": batch.block_tables.shape[1],
        "WINDOW": spec.window or _NO_WINDOW,
        "SCALE": spec.head_dim**-0.5,
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": max(_LEAST_DOT_SIZE, tile.keys * 128 // max(dim, 128)),
        "TILE_DIM": dim,
        "MATRIX_UNIT": tile.queries > 1,
    }


def _view(scratch: Tensor, dtype: torch.dtype, elements: int) -> Tensor:
    if scratch.nbytes < (needed := elements * dtype.itemsize):
        raise ValueError(f"the op needs {needed} bytes of scratch and was given {scratch.nbytes}")
    return scratch[:needed].view(dtype)
