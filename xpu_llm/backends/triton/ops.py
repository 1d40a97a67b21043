"""Binds the op interface to the kernels. A subclass says how a kernel starts."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.ops import Batch, Logprobs, Matrix, SamplingRows, StateBatch
from xpu_llm.backends.plain_cache import float8_as_bytes
from xpu_llm.backends.torch_ops import TorchOps
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import attention, experts, recurrent, rowwise, sampling, weights
from xpu_llm.backends.triton.packing import PlaneLayout
from xpu_llm.backends.triton.tiles import AttentionTile, Matmul, Tiles
from xpu_llm.backends.triton.traits import TritonTraits
from xpu_llm.base.sizes import ceil_div, round_up
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import WeightFormat

_MOST_JOINED_DIMS = 256  # more would not fit in the A-series' registers
_LEAST_DOT_SIZE = 16
_HEAD_TILE_COLUMNS = 64
_NO_WINDOW = 1 << 30
_FLOAT8_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
_SCRATCH_ALIGNMENT_BYTES = 64

Constant = int | float | str | None


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    warps: int
    threads_per_warp: int | None
    operands: tuple[Tensor | int | None, ...]
    constants: dict[str, Constant]


def _covering(size: int, least: int = 1) -> int:
    """The power of two that holds `size`, as a tile's side must be."""
    return max(least, 1 << (size - 1).bit_length())


class TritonOps(PlaneLayout, TorchOps):
    tiles: Tiles

    @abstractmethod
    def launch(self, launch: Launch) -> None: ...

    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        tile = min(self.tiles.row, _covering(table.columns, 32))
        grid = (self.view.bound(count), ceil_div(table.columns, tile))
        operands = (count, token_ids, *packing.planes(table), out)
        constants = _shape(table) | {"SCALE": float(scale), "FIRST_TOKEN": first, "TILE_COLUMNS": tile}
        self._run(weights.embed, grid, self.tiles.row_warps, operands, **constants)

    def gather_rows(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.gather_rows, (count, indices, x, out))

    def gather_columns(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.gather_columns, (count, indices, x, out))

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        tile = min(self.tiles.row, _covering(width := len(weight)))
        self._run(
            rowwise.norm,
            (self.view.bound(count), x.shape[1] // width),
            max(1, self.tiles.row_warps * tile // self.tiles.row),
            (count, x, weight, out),
            EPSILON=epsilon,
            WIDTH=width,
            X_STRIDE=x.stride(0),
            OUT_STRIDE=out.stride(0),
            ACCUMULATE=accumulate,
            TILE=tile,
        )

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
        tile = self._matmul_tile(tokens := self.view.bound(count), tokens)
        sizes = self._matmul_sizes(tile, weight, weight.rows)
        self._run_matmul(
            weights.linear_few if tile is self.tiles.few else weights.linear_many,
            (ceil_div(tokens, sizes.get("TILE_TOKENS", 1)), ceil_div(weight.rows, sizes["TILE_ROWS"])),
            tile,
            (count, x, *packing.planes(weight), bias, out),
            sizes | {"OUT_STRIDE": out.stride(0), "ACCUMULATE": accumulate},
        )

    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        self._run_in_tiles(
            rowwise.gated_activation,
            (count, gate, up, out),
            GATE_STRIDE=gate.stride(0),
            GATE_STEP=int(gate.shape[1] > 1),
            UP_STRIDE=up.stride(0),
            ACTIVATION=activation,
        )

    def soft_cap(self, count: Tensor, logits: Tensor, cap: float) -> None:
        self._run_in_tiles(rowwise.soft_cap, (count, logits), CAP=cap)

    def add(self, count: Tensor, x: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.add, (count, x, out))

    def scale(self, count: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> None:
        self._run_in_tiles(rowwise.scale, (count, x, weight, out), WEIGHT_STEP=int(len(weight) > 1))

    def multiply_heads(
        self, count: Tensor, x: Tensor, weight: Matrix, heads: int, rows: int, scratch: Tensor, out: Tensor
    ) -> None:
        columns, width = min(_HEAD_TILE_COLUMNS, _covering(weight.columns)), out.shape[1] // heads
        tile_rows = min(_covering(width), 2 * self.tiles.row // columns)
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

    def route(
        self, count: Tensor, x: Tensor, spec: MoE, offsets: Tensor | None, scales: Tensor | None, out: Tensor
    ) -> None:
        names = "uses_softmax", "logit_scale", "groups", "kept_groups", "epsilon", "factor"
        self._run(
            experts.route,
            (self.view.bound(count),),
            1,
            (count, x, offsets, scales, out),
            **{name.upper(): getattr(spec.routing, name) for name in names},
            EXPERTS=spec.count,
            ACTIVE=spec.active,
            RENORMALIZES=spec.renormalizes,
            TILE=_covering(spec.count),
        )

    def experts(
        self,
        count: Tensor,
        x: Tensor,
        scores: Tensor,
        spec: MoE,
        activation: Activation,
        gate_up: Matrix,
        down: Matrix,
        scratch: Tensor,
        out: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        tokens, hidden, tiles = min(self.view.bound(count), len(x)), x.shape[1], self.tiles
        pairs = tokens * spec.active
        choices, order, starts, shares, activated, results = _carve(
            scratch,
            *((torch.int32, size) for size in (pairs, pairs, spec.held + 1)),
            (torch.float32, pairs),
            *((x.dtype, pairs * width) for width in (spec.width, hidden)),
        )
        shape = {"HELD": spec.held, "ACTIVE": spec.active}
        routing = {
            "EXPERTS": spec.count,
            "FIRST_HELD": spec.first_held,
            "STRIDE": scores.stride(0),
            "RENORMALIZES": spec.renormalizes,
            "HAS_WEIGHTS": spec.routing is not None,
            "TILE": _covering(spec.count),
        }
        self._run(experts.choose, (tokens,), 1, (count, scores, choices, shares), **shape, **routing)
        if (tile := self._matmul_tile(tokens, pairs // spec.count)) is not tiles.few:
            operands, sorting = (count, choices, order, starts), {"ACTIVE": spec.active, "TILE": tiles.row}
            self._run(experts.sort_pairs, (spec.held,), tiles.row_warps, operands, **sorting)
        before, after = (shares, None) if spec.weighs_inputs else (None, shares)
        alpha, limit = spec.swiglu or (None, None)
        gating = {"GATED": spec.is_gated, "ALPHA": alpha, "LIMIT": limit}
        for inputs, weight, width, applied, outputs in (
            (x, gate_up, spec.width, activation, (before, gate_up_bias, activated)),
            (activated, down, hidden, None, (None, down_bias, results)),
        ):
            sizes = self._matmul_sizes(tile, weight, width, accumulators=2 if applied else 1)
            constants = sizes | shape | gating | {"WIDTH": width, "ACTIVATION": applied}
            row_tiles, planes = ceil_div(width, sizes["TILE_ROWS"]), packing.planes(weight)
            if tile is tiles.few:
                kernel, programs, given = experts.experts_few, pairs, [count, inputs, *planes, choices]
            else:
                programs = pairs // tile.tokens + spec.held
                kernel, given = experts.experts_many, [inputs, *planes, order, starts]
            self._run_matmul(kernel, (programs, row_tiles), tile, (*given, *outputs), constants)
        self._run_in_tiles(experts.add_experts, (count, results, choices, after, out), **shape)

    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        heads, dim = spec.query_heads + spec.stored_heads, _covering(spec.head_dim)
        tile_heads = min(_covering(heads), max(1, self.tiles.row // dim))
        stretch = spec.head_dim & -spec.head_dim if cache.dtype == torch.int8 and not spec.is_latent else 1
        self._run(
            rowwise.rope_store,
            (self.view.bound(batch.token_count), ceil_div(heads, tile_heads)),
            self.tiles.row_warps,
            (batch.token_count, batch.positions, batch.slots, cos_sin, qkv, float8_as_bytes(cache)),
            **_heads(spec, qkv, cache),
            ALL_HEADS=heads,
            ROPE_START=spec.rope_start,
            ROPE_WIDTH=spec.rope.width,
            INTERLEAVED=spec.rope.is_interleaved,
            SCALES=int(spec.rope.query_scaling is not None),
            SPREAD_STAGES=stretch.bit_length() - 1,
            TILE_HEADS=tile_heads,
            TILE_DIM=dim,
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
        sinks: Tensor | None = None,
    ) -> None:
        if (tokens := self.view.bound(batch.token_count)) > 1:
            tile = self.tiles.prompt_attention.for_heads_of(spec.head_dim)
            queries = tokens * spec.query_heads // spec.kv_heads
            # The fewest programs that may have work: all those tokens may be one sequence's.
            programs = ceil_div(queries, tile.queries) * spec.kv_heads
            part_floats = tokens * spec.query_heads * (spec.head_dim + 2)
            bounds = self.tiles.busy_programs // programs, scratch.nbytes // (4 * part_floats)
            part_count = max(1, min(TritonTraits.context_parts, *bounds))
            parts = _carve(scratch, (torch.float32, part_count * part_floats))[0] if part_count > 1 else None
            grid = (queries // tile.queries + self._sequences(batch), spec.kv_heads, part_count)
            constants = _attention_constants(batch, spec, block_size, qkv, cache, tile)
            operands = (
                batch.token_count,
                *_paging(batch),
                qkv,
                float8_as_bytes(cache),
                sinks,
                parts,
                part_count,
                out,
            )
            self._run(attention.attend_prompts, grid, tile.warps, operands, **constants)
            if parts is not None:
                self._join_parts(batch, spec, tokens, sinks, parts, part_count, out, of_prompts=True)
        self.attend_decoding(batch, spec, block_size, qkv, cache, scratch, out, sinks)

    def attend_decoding(
        self,
        batch: Batch,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        scratch: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """The part of `attention` for sequences with one new token."""
        tile = self.tiles.decoding_attention.for_heads_of(spec.head_dim)
        sequences, group = self._sequences(batch), spec.query_heads // spec.kv_heads
        constants = _attention_constants(batch, spec, block_size, qkv, cache, tile)
        head_tiles = spec.kv_heads * ceil_div(group, tile.queries)
        part_count = min(
            TritonTraits.context_parts, ceil_div(self.tiles.busy_programs, max(1, sequences) * head_tiles)
        )
        (parts,) = _carve(
            scratch, (torch.float32, sequences * spec.query_heads * part_count * (spec.head_dim + 2))
        )
        tensors = (*_paging(batch), qkv, float8_as_bytes(cache), parts)
        grid = head_tiles, part_count, sequences
        self._run(attention.attend_parts, grid, tile.warps, (*tensors, part_count), **constants)
        self._join_parts(batch, spec, sequences, sinks, parts, part_count, out, of_prompts=False)

    def convolve(
        self,
        batch: StateBatch,
        x: Tensor,
        taps: Matrix,
        tails: Tensor,
        out: Tensor,
        bias: Tensor | None = None,
        activation: Activation = "silu",
    ) -> None:
        tile = self.tiles.convolution
        is_decoding = self.view.bound(batch.token_count) <= self.tiles.few.tokens
        channels = min(tile.columns, _covering(taps.rows))
        self._run(
            recurrent.convolve,
            (ceil_div(taps.rows, channels), self._sequences(batch)),
            tile.warps,
            (*_states(batch), x, packing.planes(taps).values, bias, tails, out),
            ACTIVATION=activation,
            CHANNELS=taps.rows,
            STRIDE=x.stride(0),
            TAPS=taps.columns,
            TILE_TOKENS=1 if is_decoding else tile.rows,
            TILE_CHANNELS=channels,
        )

    def delta_rule(
        self,
        batch: StateBatch,
        spec: GatedDeltaNet,
        qkv: Tensor,
        rates: Tensor,
        decay: Tensor,
        states: Tensor,
        out: Tensor,
    ) -> None:
        self._run_scan(recurrent.delta_rule, batch, spec.key_heads, (qkv, rates, decay, states, out))

    def selective_scan(
        self,
        batch: StateBatch,
        spec: Mamba2,
        x: Tensor,
        steps: Tensor,
        decay: Tensor,
        states: Tensor,
        out: Tensor,
    ) -> None:
        operands = x, steps, decay, states, out
        self._run_scan(recurrent.selective_scan, batch, spec.groups, operands, STEPS_STRIDE=steps.stride(0))

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        bound = min(self.view.bound(count), len(logits))
        sizes = self._logit_sizes(logits)
        warps = self.tiles.logit_warps
        shares, lanes = TritonTraits.logit_shares(vocabulary := logits.shape[1]), TritonTraits.share_lanes
        tiles, leading = ceil_div(vocabulary, sizes["TILE"]), shares * lanes * TritonTraits.lane_leaders
        marks, floors, leaders, notes, sums = _carve(
            scratch,
            *((torch.int32, bound * size) for size in (vocabulary, 1)),
            *((torch.float32, bound * size) for size in (leading, shares * sampling.NOTES.value, tiles)),
        )
        masks = (count, rows.history_length, rows.bias_count, rows.has_mask, rows.mask, marks)
        self._run(sampling.start_marks, (bound, tiles), warps, masks, **sizes)
        biases = {"BIASES": rows.bias_tokens.shape[1]}
        history = (rows.history, rows.history_length, rows.prompt_length)
        listed = (count, *history, rows.bias_tokens, rows.bias_count, marks)
        self._run(
            sampling.mark_tokens, (bound,), warps, listed, CAPACITY=rows.history.shape[1], **sizes, **biases
        )

        draws, cuts = (rows.temperature, rows.given_token), (rows.top_n_sigma, rows.top_k, rows.top_p)
        penalties = (rows.repetition_penalty, rows.presence_penalty, rows.frequency_penalty)
        adjustments = (rows.history_length, rows.bias_count, rows.bias_values, rows.has_mask)
        self._run(
            sampling.survey,
            (bound, shares),
            warps,
            (count, logits, marks, *draws, *cuts, *penalties, *adjustments, leaders, notes),
            **biases,
            VOCABULARY=vocabulary,
            SHARES=shares,
            LANES=lanes,
            DEPTH=_covering(ceil_div(vocabulary, shares * lanes)),
            LEADERS=TritonTraits.lane_leaders,
        )
        sizes |= {"SHARES": shares, "TILE_SHARES": _covering(shares)}
        given = (count, marks.view(torch.float32), *draws)
        search = {"LEADING": leading, "SEARCH_BITS": self.tiles.search_bits}
        self._run(sampling.cut, (bound,), warps, (*given, *cuts, leaders, notes, floors), **sizes, **search)
        kept = (*given, rows.min_p, notes, floors, sums)
        self._run(sampling.weigh, (bound, tiles), warps, kept, **sizes)
        self._run(
            sampling.sample, (bound,), warps, (*kept, rows.uniform, out), **sizes, TILE_SUMS=_covering(tiles)
        )

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, logprobs: Logprobs) -> None:
        results = (logprobs.chosen, logprobs.top_tokens, logprobs.top_values)
        operands = (count, logits, tokens, logprobs.top_logprobs, *results)
        sizes = self._logit_sizes(logits) | {"MAX_LOGPROBS": logprobs.top_tokens.shape[1]}
        grid = (self.view.bound(count),)
        self._run(sampling.log_probabilities, grid, self.tiles.logit_warps, operands, **sizes)

    def _run_scan(
        self,
        kernel: Any,
        batch: StateBatch,
        key_heads: int,
        operands: tuple[Tensor, ...],
        **constants: Constant,
    ) -> None:
        """The states are the last operand but one."""
        tile, (heads, key_dim, value_dim) = self.tiles.state, operands[-2].shape[1:]
        keys = _covering(key_dim)
        values = min(_covering(value_dim), max(1, tile.columns * tile.rows // keys))
        self._run(
            kernel,
            (ceil_div(value_dim, values), heads, self._sequences(batch)),
            tile.warps,
            (*_states(batch), *operands),
            KEY_HEADS=key_heads,
            HEADS=heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            TILE_KEYS=keys,
            TILE_VALUES=values,
            **constants,
        )

    def _join_parts(
        self,
        batch: Batch,
        spec: Attention,
        rows: int,
        sinks: Tensor | None,
        parts: Tensor,
        part_count: int,
        out: Tensor,
        of_prompts: bool,
    ) -> None:
        tile_dim = min(_covering(spec.head_dim, _LEAST_DOT_SIZE), _MOST_JOINED_DIMS)
        self._run(
            attention.join_parts,
            (spec.query_heads, rows, ceil_div(spec.head_dim, tile_dim)),
            self.tiles.row_warps,
            (batch.token_count, batch.sequence_count, batch.query_starts, sinks, parts, part_count, out),
            OF_PROMPTS=of_prompts,
            QUERY_HEADS=spec.query_heads,
            DIM=spec.head_dim,
            TILE_PARTS=TritonTraits.context_parts,
            TILE_DIM=tile_dim,
        )

    def _matmul_tile(self, tokens: int, tokens_per_matrix: int) -> Matmul:
        # Without a matrix unit, the empty places of a tile cost as much as tokens.
        if (tokens if self.tiles.matrix_unit else tokens_per_matrix) <= self.tiles.few.tokens:
            return self.tiles.few
        return self.tiles.batch if tokens_per_matrix <= 2 * self.tiles.batch.tokens else self.tiles.prompt

    def _matmul_sizes(
        self, tile: Matmul, weight: Matrix, outputs: int, accumulators: int = 1
    ) -> dict[str, Any]:
        sizes, columns = _shape(weight), tile.columns
        rows = min(tile.rows, _covering(outputs, _LEAST_DOT_SIZE))
        if tile is not self.tiles.few:
            sizes |= {"TILE_TOKENS": tile.tokens, "MATRIX_UNIT": self.tiles.matrix_unit}
        if sizes.get("MATRIX_UNIT"):
            is_crowded = weight.format.has_minimum or weight.format.super_block or sizes["BITS"] == 6
            if tile is self.tiles.prompt and accumulators > 1:
                rows, is_crowded = max(_LEAST_DOT_SIZE, rows // accumulators), True
            columns //= self.tiles.crowded_registers if is_crowded else 1
        else:
            columns *= 4 if sizes["BITS"] == 8 else 8
        if tile is self.tiles.few:
            if not sizes["BITS"]:
                rows = max(1, rows // 4)  # a lane's floats take four times the registers of its word
            elif _unpacks_in_steps(weight.format):
                rows = max(1, rows // self.tiles.unpacking_registers)
        elif not self.tiles.matrix_unit:
            rows //= 2 if not sizes["BITS"] or _unpacks_in_steps(weight.format) else accumulators
        return sizes | {
            "TILE_ROWS": max(rows, _covering(ceil_div(outputs, self.tiles.most_programs_across))),
            "TILE_COLUMNS": min(columns, _covering(weight.columns, 32)),
        }

    def _sequences(self, batch: Batch | StateBatch) -> int:
        return min(self.view.bound(batch.sequence_count), len(batch.query_starts) - 1)

    def _logit_sizes(self, logits: Tensor) -> dict[str, int]:
        return {"VOCABULARY": logits.shape[1], "TILE": min(self.tiles.logits, _covering(logits.shape[1]))}

    def _run_in_tiles(self, kernel: Any, operands: tuple[Any, ...], **constants: Constant) -> None:
        """A program for each tile of each row. The count is the first operand, and the output the last."""
        width = operands[-1].shape[1]
        tile = min(self.tiles.row, _covering(width))
        grid = (self.view.bound(operands[0]), ceil_div(width, tile))
        self._run(kernel, grid, self.tiles.row_warps, operands, WIDTH=width, TILE=tile, **constants)

    def _run_matmul(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        tile: Matmul,
        operands: tuple[Tensor | None, ...],
        constants: dict[str, Constant],
    ) -> None:
        if all(grid):
            threads = tile.threads_per_warp or self.tiles.threads_per_warp
            self.launch(Launch(kernel, grid, tile.warps, threads, operands, constants))

    def _run(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        warps: int,
        operands: tuple[Tensor | int | None, ...],
        **constants: Constant,
    ) -> None:
        if all(grid):
            self.launch(Launch(kernel, grid, warps, self.tiles.threads_per_warp, operands, constants))


def _unpacks_in_steps(format: WeightFormat) -> bool:
    return format.bits not in (4, 8) or format.has_minimum or bool(format.levels or format.super_block)


def _shape(matrix: Matrix) -> dict[str, Any]:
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


def _heads(spec: Attention, qkv: Tensor, cache: Tensor) -> dict[str, int]:
    return {
        "QUERY_HEADS": spec.query_heads,
        "KV_HEADS": spec.kv_heads,
        "DIM": spec.head_dim,
        "SLOTS": cache.shape[2],
        "STRIDE": qkv.stride(0),
        "EXPONENT_BITS": _FLOAT8_EXPONENT_BITS.get(cache.dtype, 0),
    }


def _paging(batch: Batch) -> tuple[Tensor, ...]:
    return batch.sequence_count, batch.query_starts, batch.positions, batch.block_tables


def _states(batch: StateBatch) -> tuple[Tensor, ...]:
    return batch.sequence_count, batch.query_starts, batch.sources, batch.targets, batch.snapshots


def _attention_constants(
    batch: Batch, spec: Attention, block_size: int, qkv: Tensor, cache: Tensor, tile: AttentionTile
) -> dict[str, Any]:
    dim = _covering(spec.head_dim, _LEAST_DOT_SIZE)
    return _heads(spec, qkv, cache) | {
        "BLOCK_SIZE": block_size,
        "TABLE_WIDTH": batch.block_tables.shape[1],
        "WINDOW": spec.window or _NO_WINDOW,
        "CHUNKED": spec.is_chunked,
        "LATENT": spec.is_latent,
        "SCALE": spec.score_scale,
        "CAP": spec.score_cap,
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": max(_LEAST_DOT_SIZE if tile.queries > 1 else 1, tile.keys * 128 // max(dim, 128)),
        "TILE_DIM": dim,
        "MATRIX_UNIT": tile.queries > 1,
    }


def _carve(scratch: Tensor, *arrays: tuple[torch.dtype, int]) -> list[Tensor]:
    views, end = [], 0
    for dtype, elements in arrays:
        start = round_up(end, _SCRATCH_ALIGNMENT_BYTES)
        if scratch.nbytes < (end := start + elements * dtype.itemsize):
            raise ValueError(f"the op needs {end} bytes of scratch and was given {scratch.nbytes}")
        views.append(scratch[start:end].view(dtype))
    return views
