"""Launches the kernels that carry a state from token to token."""

from typing import Any

from torch import Tensor

from xpu_llm.backends.ops import Matrix, StateBatch
from xpu_llm.backends.triton import packing
from xpu_llm.backends.triton.kernels import recurrent
from xpu_llm.backends.triton.launcher import Constant, Launcher
from xpu_llm.backends.triton.tiles import covering
from xpu_llm.base.sizes import ceil_div
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.mamba2 import Mamba2


class RecurrentOps(Launcher):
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
        channels = min(tile.columns, covering(taps.rows))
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
        keys = covering(key_dim)
        values = min(covering(value_dim), max(1, tile.columns * tile.rows // keys))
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


def _states(batch: StateBatch) -> tuple[Tensor, ...]:
    return batch.sequence_count, batch.query_starts, batch.sources, batch.targets, batch.snapshots
