"""The ops as plainly as they can be written, in float32. The simplest ones are their defaults."""

from collections.abc import Iterator
from ctypes import c_int64

import torch
from torch import Tensor

from xpu_llm.backends import plain_cache
from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import Batch, Matrix, SamplingRows, StateBatch
from xpu_llm.backends.reference.recurrent import delta_step, scan, selective_step
from xpu_llm.backends.reference.sampling import sample_row
from xpu_llm.backends.reference.traits import REFERENCE
from xpu_llm.backends.torch_ops import ACTIVATIONS, activate_expert, first_visible, slices
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.moe import MoE


class ReferenceBackend(Backend):
    traits = REFERENCE

    def __init__(self, threads: int, progress: c_int64) -> None:
        self.progress = progress
        self._threads = threads
        self.description = f"reference ops in torch, {threads} threads"

    def finish_loading(self) -> None:
        torch.set_num_threads(self._threads)

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        stretches = x[:count].unflatten(1, (-1, len(weight)))
        normed = torch.nn.functional.rms_norm(stretches, weight.shape, weight, epsilon).flatten(1)
        out[:count] = out[:count] + normed if accumulate else normed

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
        for rows, product in self._matmuls(x[:count], weight, range(weight.rows)):
            if bias is not None:
                product += bias[rows]
            out[:count, rows] = out[:count, rows] + product if accumulate else product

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
        for adapter, rank in enumerate(ranks.tolist()):
            tokens = (adapters[:count] == adapter).nonzero().flatten()
            for part in slices(
                rank if len(tokens) else 0, max(x.shape[1], out.shape[1]), REFERENCE.slice_elements
            ):
                out[tokens] += x[tokens] @ down[adapter, part].float().T @ up[adapter, part].float()
                self.progress.value += 1

    def _matmuls(self, x: Tensor, weight: Matrix, rows: range) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, REFERENCE.slice_elements // max(weight.columns, len(x)))
        for first in rows[::step]:
            strip = slice(first, min(first + step, rows.stop))
            yield strip, x @ self.expand(weight, strip).T
            self.progress.value += 1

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
        def times(inputs: Tensor, weight: Matrix, bias: Tensor | None, expert: int, rows: int) -> Tensor:
            first = (expert - spec.first_held) * (weight.rows // spec.held)
            product = torch.cat(
                [p for _, p in self._matmuls(inputs, weight, range(first, first + rows))], dim=1
            )
            return product if bias is None else product + bias[first : first + rows]

        scores = scores[:count, : spec.count]
        chosen = scores.sort(dim=1, descending=True, stable=True).indices[:, : spec.active]
        weights = (scores if spec.routing else scores.softmax(1)).gather(1, chosen)
        if spec.renormalizes and not spec.routing:
            weights /= weights.sum(1, keepdim=True)
        for expert in sorted(set(chosen.flatten().tolist()).intersection(spec.held_range)):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            before, after = (weights[tokens, ranks, None], 1)[:: 1 if spec.weighs_inputs else -1]
            projected = times(
                x[tokens] * before, gate_up, gate_up_bias, expert, (1 + spec.is_gated) * spec.width
            )
            activated = activate_expert(spec, activation, projected)
            out[tokens] += times(activated, down, down_bias, expert, x.shape[1]).mul_(after)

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
        for sequence in range(int(batch.sequence_count)):
            tokens = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            lasts = batch.positions[tokens, None]
            firsts = first_visible(spec, lasts)
            if (spans := batch.spans_for(spec)) is not None:
                firsts, lasts = firsts.minimum(spans[tokens, :1]), spans[tokens, 1:]
            context = torch.arange(max(0, int(firsts[0])), int(lasts[-1]) + 1)
            slots = batch.block_tables[sequence, context // block_size] * block_size + context % block_size
            hidden = (context > lasts) | (context < firsts)
            for head in range(spec.query_heads):
                kv_head = head // (spec.query_heads // spec.kv_heads)
                keys, values = (
                    plain_cache.read(cache, kind, kv_head, slots, torch.float32) for kind in (0, -1)
                )
                columns = slice(head * spec.head_dim, (head + 1) * spec.head_dim)
                scores = (qkv[tokens, columns] @ keys.T).mul_(spec.score_scale)
                if spec.score_cap is not None:
                    scores.div_(spec.score_cap).tanh_().mul_(spec.score_cap)
                scores.masked_fill_(hidden, -torch.inf)
                if sinks is not None:
                    scores = torch.cat([scores, sinks[head].expand(len(scores), 1)], dim=1)
                out[tokens, columns] = scores.softmax(-1)[:, : len(values)] @ values
                self.progress.value += 1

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
        weights = self.unpack(taps, slice(None)).view(torch.float32).T

        def advance(tail: Tensor, token: int) -> Tensor:
            inputs = torch.cat([tail, x[token, None]])
            out[token] = ACTIVATIONS[activation]((inputs * weights).sum(0) + (0 if bias is None else bias))
            return inputs[1:]

        scan(batch, tails, advance, self.progress)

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
        def advance(state: Tensor, token: int) -> Tensor:
            state, out[token] = delta_step(spec, state, qkv[token], rates[token], decay)
            return state

        scan(batch, states, advance, self.progress)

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
        def advance(state: Tensor, token: int) -> Tensor:
            state, out[token] = selective_step(spec, state, x[token], steps[token], decay)
            return state

        scan(batch, states, advance, self.progress)

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        for row in range(int(count)):
            out[row] = sample_row(logits[row], rows, row)
            self.progress.value += 1
