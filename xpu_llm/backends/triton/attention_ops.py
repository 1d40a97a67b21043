"""Launches the kernels that fill a KV cache and attend over it."""

from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.ops import Batch
from xpu_llm.backends.plain_cache import float8_as_bytes
from xpu_llm.backends.triton.kernels import attention, rowwise
from xpu_llm.backends.triton.launcher import Launcher, carve
from xpu_llm.backends.triton.options import Threads
from xpu_llm.backends.triton.tiles import LEAST_DOT_SIZE, AttentionTile, covering
from xpu_llm.backends.triton.traits import TritonTraits
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.attention import Attention

_MOST_JOINED_DIMS = 256  # more would not fit in the A-series' registers
_NO_WINDOW = 1 << 30
_FLOAT8_EXPONENT_BITS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}


class AttentionOps(Launcher):
    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        heads, dim = spec.query_heads + spec.stored_heads, covering(spec.head_dim)
        tile_heads = min(covering(heads), max(1, self.tiles.row // dim))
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
            parts = carve(scratch, (torch.float32, part_count * part_floats))[0] if part_count > 1 else None
            grid = (queries // tile.queries + self._sequences(batch), spec.kv_heads, part_count)
            constants = _attention_constants(batch, spec, block_size, qkv, cache, tile)
            operands = (
                batch.token_count,
                *_paging(batch, spec),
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
        (parts,) = carve(
            scratch, (torch.float32, sequences * spec.query_heads * part_count * (spec.head_dim + 2))
        )
        tensors = (*_paging(batch, spec), qkv, float8_as_bytes(cache), parts)
        grid = head_tiles, part_count, sequences
        # Wider entries would not fit in the shared memory of smaller GPUs.
        threads = Threads(tile.warps, stages=tile.stages if cache.itemsize <= 2 else None)
        self._run(attention.attend_parts, grid, threads, (*tensors, part_count), **constants)
        self._join_parts(batch, spec, sequences, sinks, parts, part_count, out, of_prompts=False)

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
        tile_dim = min(covering(spec.head_dim, LEAST_DOT_SIZE), _MOST_JOINED_DIMS)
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


def _heads(spec: Attention, qkv: Tensor, cache: Tensor) -> dict[str, int]:
    return {
        "QUERY_HEADS": spec.query_heads,
        "KV_HEADS": spec.kv_heads,
        "DIM": spec.head_dim,
        "SLOTS": cache.shape[2],
        "STRIDE": qkv.stride(0),
        "EXPONENT_BITS": _FLOAT8_EXPONENT_BITS.get(cache.dtype, 0),
    }


def _paging(batch: Batch, spec: Attention) -> tuple[Tensor | None, ...]:
    return (
        batch.sequence_count,
        batch.query_starts,
        batch.positions,
        batch.spans_for(spec),
        batch.block_tables,
    )


def _attention_constants(
    batch: Batch, spec: Attention, block_size: int, qkv: Tensor, cache: Tensor, tile: AttentionTile
) -> dict[str, Any]:
    dim = covering(spec.head_dim, LEAST_DOT_SIZE)
    return _heads(spec, qkv, cache) | {
        "BLOCK_SIZE": block_size,
        "TABLE_WIDTH": batch.block_tables.shape[1],
        "WINDOW": spec.window or _NO_WINDOW,
        "CHUNKED": spec.is_chunked,
        "LATENT": spec.is_latent,
        "SCALE": spec.score_scale,
        "CAP": spec.score_cap,
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": max(LEAST_DOT_SIZE if tile.queries > 1 else 1, tile.keys * 128 // max(dim, 128)),
        "TILE_DIM": dim,
        "MATRIX_UNIT": tile.queries > 1,
    }
