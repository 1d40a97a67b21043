"""Each op's default, in plain torch. It runs wherever a backend has no kernel, or a wrong one.

They go through their operands in slices, so that their temporaries stay within `default_temporary_bytes`,
and they use no float64.
"""

from collections.abc import Callable, Iterator
from ctypes import c_int64
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends import plain_cache, torch_recurrent, torch_sampling
from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.ops import NO_BLOCK, NO_TOKEN, Batch, Logprobs, Matrix, Ops, SamplingRows, StateBatch
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.hadamard import hadamard

SLICE_ELEMENTS = 1 << 21


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "identity": lambda x: x,
    "gelu": torch.nn.functional.gelu,
}


def activate_expert(spec: MoE, activation: Activation, projected: Tensor) -> Tensor:
    gate, up = projected[:, : spec.width], projected[:, -spec.width :]
    if spec.swiglu is None:
        return ACTIVATIONS[activation](gate) * up
    alpha, limit = spec.swiglu
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def first_visible(spec: Attention, position: Any) -> Any:
    """The oldest key that a query sees, for a number or a tensor. It may be negative."""
    if spec.window is None:
        return position * 0
    return position - (position % spec.window if spec.is_chunked else spec.window - 1)


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :count]


def choose_experts(spec: MoE, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts, the best first, and their weights."""
    chosen = _best(scores, spec.active)
    weights = (scores if spec.routing else scores.softmax(1)).gather(1, chosen)
    if spec.renormalizes and not spec.routing:
        weights /= weights.sum(1, keepdim=True)
    return chosen, weights


def slices(count: int, width: int, elements: int = SLICE_ELEMENTS) -> Iterator[slice]:
    step = max(1, elements // width)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def finish_matmul(product: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool) -> None:
    if bias is not None:
        product += bias
    if accumulate:
        out += product
    else:
        out.copy_(product)


class HostView:
    """What the host knows of a step, so that an op need not wait for the GPU to learn a size."""

    def __init__(self) -> None:
        self.padded_rows: int | None = None  # while a graph is captured
        self._twins: dict[int, Tensor] = {}

    def pair(self, on_gpu: Tensor, on_host: Tensor) -> None:
        self._twins[id(on_gpu)] = on_host

    def of(self, tensor: Tensor) -> Tensor:
        return self._twins.get(id(tensor), tensor)

    def bound(self, count: Tensor) -> int:
        return self.padded_rows or int(self.of(count))


class TorchOps(Ops, WeightLayout):
    attention_elements = SLICE_ELEMENTS  # scores at a time
    view = HostView()
    progress = c_int64()  # a backend has its own

    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        for rows in slices(self.view.bound(count), table.columns):
            wanted = token_ids[rows] - first
            held = wanted.clamp(0, table.rows - 1)
            values = self.expand(table, held).float().mul_(scale)
            out[rows] = torch.where((held == wanted).unsqueeze(1), values.to(out.dtype), out[rows])

    def gather_rows(
        self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        for rows in slices(self.view.bound(count), 2 * x.shape[1]):
            values = x.index_select(0, indices[rows].clamp(min=0))
            values = values + out[rows] if accumulate else values
            out[rows] = torch.where(indices[rows, None] >= 0, values.to(out.dtype), out[rows])

    def pool_rows(self, count: Tensor, starts: Tensor, ends: Tensor, x: Tensor, out: Tensor) -> None:
        firsts, lasts = (self.view.of(bounds)[: self.view.bound(count)].tolist() for bounds in (starts, ends))
        for row, (start, end) in enumerate(zip(firsts, lasts, strict=True)):
            total = torch.zeros_like(out[row], dtype=torch.float32)
            for rows in slices(end - start, x.shape[1]):
                total += x[start:end][rows].float().sum(0)
            out[row] = total / max(end - start, 1)

    def gather_columns(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] = x[rows].index_select(1, indices)

    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            values = x[rows].float().unflatten(1, (-1, len(weight)))
            normed = (values * (values.square().mean(2, keepdim=True) + epsilon).rsqrt()).mul_(weight)
            finish_matmul(normed.flatten(1), None, out[rows], accumulate)

    def layer_norm(
        self, count: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] = torch.nn.functional.layer_norm(x[rows].float(), weight.shape, weight, bias, epsilon)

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
        for strip in slices(weight.rows, weight.columns):
            expanded = self.expand(weight, strip).to(x.dtype)
            for tokens in slices(self.view.bound(count), len(expanded)):
                product = x[tokens] @ expanded.T
                finish_matmul(product, None if bias is None else bias[strip], out[tokens, strip], accumulate)
                self.progress.value += 1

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
        """Only the device knows the ranks, so what lies beyond them is masked."""
        known, width = self.view.of(adapters), 2 * max(x.shape[1], out.shape[1])
        for rows in slices(self.view.bound(count), width):
            for adapter in sorted({own for own in known[rows].tolist() if own >= 0}):
                is_held = torch.arange(down.shape[1], device=x.device).unsqueeze(1) < ranks[adapter]
                inputs, total = x[rows].float(), out[rows].to(torch.float32, copy=True)
                for part in slices(down.shape[1], width):
                    first, second = (
                        torch.where(is_held[part], m[adapter, part], 0).float() for m in (down, up)
                    )
                    total.addmm_(inputs @ first.T, second)
                out[rows] = torch.where(adapters[rows, None] == adapter, total.to(out.dtype), out[rows])
                self.progress.value += 1

    def activate(self, count: Tensor, x: Tensor, activation: Activation, out: Tensor) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] = ACTIVATIONS[activation](x[rows].float())

    def clamp(self, count: Tensor, x: Tensor, bounds: Tensor, out: Tensor) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] = x[rows].float().clamp(bounds[:1], bounds[1:])

    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        for rows in slices(self.view.bound(count), 2 * up.shape[1]):
            out[rows] = ACTIVATIONS[activation](gate[rows].float()) * up[rows]

    def soft_cap(self, count: Tensor, logits: Tensor, cap: float) -> None:
        logits[: self.view.bound(count)].div_(cap).tanh_().mul_(cap)

    def add(self, count: Tensor, x: Tensor, out: Tensor) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] += x[rows]

    def scale(self, count: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> None:
        for rows in slices(self.view.bound(count), x.shape[1]):
            out[rows] = x[rows] * weight

    def multiply_heads(
        self, count: Tensor, x: Tensor, weight: Matrix, heads: int, rows: int, scratch: Tensor, out: Tensor
    ) -> None:
        inputs, results = (tensor.unflatten(1, (heads, -1)) for tensor in (x, out))
        for head in range(heads):
            first = head * (weight.rows // heads)
            own = self.expand(weight, slice(first, first + rows)).to(x.dtype)
            for tokens in slices(self.view.bound(count), rows):
                results[tokens, head, :rows] = inputs[tokens, head, : weight.columns] @ own.T
        tokens = slice(self.view.bound(count))
        results[tokens, :, rows:] = inputs[tokens, :, weight.columns :][..., : results.shape[2] - rows]

    def route(
        self, count: Tensor, x: Tensor, spec: MoE, offsets: Tensor | None, scales: Tensor | None, out: Tensor
    ) -> None:
        routing = spec.routing
        assert routing is not None
        for rows in slices(self.view.bound(count), 8 * spec.count):
            logits = x[rows] * routing.logit_scale
            shares = logits.softmax(1) if routing.uses_softmax else logits.sigmoid()
            keys = x[rows] if offsets is None else shares + offsets
            if routing.kept_groups < routing.groups:
                groups = keys.unflatten(1, (routing.groups, -1))
                kept = _best(sums := groups.topk(2).values.sum(2), routing.kept_groups)
                keys = (groups + torch.full_like(sums, -torch.inf).scatter_(1, kept, 0).unsqueeze(2)).flatten(
                    1
                )
            weights = shares.gather(1, chosen := _best(keys, spec.active))
            if spec.renormalizes:
                weights /= weights.sum(1, keepdim=True) + routing.epsilon
            weights *= routing.factor if scales is None else routing.factor * scales[chosen]
            out[rows] = torch.full_like(keys, -torch.inf).scatter_(1, chosen, weights)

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
        """Expert by expert, so unlike the other ops it waits for the GPU."""

        def times(inputs: Tensor, weight: Matrix, bias: Tensor | None, expert: int, rows: int) -> Tensor:
            first = (expert - spec.first_held) * (weight.rows // spec.held)
            strips = (slice(first + s.start, first + s.stop) for s in slices(rows, weight.columns))
            product = torch.cat(
                [inputs.to(x.dtype) @ self.expand(weight, s).to(x.dtype).T for s in strips], dim=1
            )
            return product.float() if bias is None else product + bias[first : first + rows]

        for rows in slices(self.view.bound(count), max(2 * spec.width, x.shape[1], 4 * spec.count)):
            chosen, weights = choose_experts(spec, scores[rows, : spec.count])
            total = torch.zeros_like(out[rows], dtype=torch.float32)
            for expert in sorted(set(chosen.flatten().tolist()).intersection(spec.held_range)):
                tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
                inputs, weight = x[rows][tokens], weights[tokens, ranks].unsqueeze(1)
                inputs = inputs * weight if spec.weighs_inputs else inputs
                projected = times(inputs, gate_up, gate_up_bias, expert, (1 + spec.is_gated) * spec.width)
                result = times(
                    activate_expert(spec, activation, projected), down, down_bias, expert, x.shape[1]
                )
                total.index_add_(0, tokens, result if spec.weighs_inputs else result * weight)
            out[rows] += total

    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        for rows in slices(self.view.bound(batch.token_count), spec.qkv_width):
            heads = qkv[rows, : spec.query_width + spec.stored_heads * spec.head_dim].unflatten(
                1, (-1, spec.head_dim)
            )
            queries_and_keys, width = heads[:, : spec.query_heads + spec.kv_heads], spec.rope.width
            table = cos_sin.index_select(0, batch.positions[rows]).unsqueeze(1)
            (cos, sin), turning = (
                table[..., :width].chunk(2, dim=-1),
                queries_and_keys[..., spec.rope_start :][..., :width],
            )
            low, high = (
                (turning[..., ::2], turning[..., 1::2])
                if spec.rope.is_interleaved
                else turning.chunk(2, dim=-1)
            )
            new_low, new_high = low * cos - high * sin, high * cos + low * sin
            low.copy_(new_low)
            high.copy_(new_high)
            if spec.rope.query_scaling:
                heads[:, : spec.query_heads] *= table[..., width:]
            if cache.dtype == torch.int8 and not spec.is_latent:
                queries_and_keys.copy_(hadamard(queries_and_keys))
            if spec.stores:
                stored = heads[:, spec.query_heads :].transpose(0, 1).unflatten(0, (spec.planes, -1))
                plain_cache.store(cache, batch.slots[rows], stored)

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
        for sequence, tokens in self.sequences(batch):
            self.attend_sequence(batch, sequence, tokens, spec, block_size, qkv, cache, out, sinks)

    def sequences(self, batch: Batch | StateBatch) -> Iterator[tuple[int, slice]]:
        starts = self.view.of(batch.query_starts).tolist()
        return enumerate(slice(*starts[at : at + 2]) for at in range(self.view.bound(batch.sequence_count)))

    def attend_sequence(
        self,
        batch: Batch,
        sequence: int,
        tokens: slice,
        spec: Attention,
        block_size: int,
        qkv: Tensor,
        cache: Tensor,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> None:
        """Gathers the blocks of one KV head at a time."""
        length, group = tokens.stop - tokens.start, spec.query_heads // spec.kv_heads
        lasts, spans = batch.positions[tokens, None], batch.spans_for(spec)
        firsts = first_visible(spec, lasts)
        if spans is not None:
            firsts, lasts = firsts.minimum(spans[tokens, :1]), spans[tokens, 1:]
        whole = self._seen_by(batch, spec, range(tokens.start, tokens.stop))
        context = torch.arange(whole.start, whole.stop, dtype=torch.int32, device=qkv.device)
        slots = (
            batch.block_tables[sequence].index_select(0, context // block_size) * block_size
            + context % block_size
        )
        queries, results = (
            t[tokens, : spec.query_width].unflatten(1, (spec.kv_heads, group, -1)) for t in (qkv, out)
        )
        for head in range(spec.kv_heads):
            keys, values = (plain_cache.read(cache, kind, head, slots, qkv.dtype) for kind in (0, -1))
            own_sinks = None if sinks is None else sinks.view(spec.kv_heads, group, 1, 1)[head]
            for rows in slices(length, group * max(len(context), 4 * spec.head_dim), self.attention_elements):
                own = self._seen_by(batch, spec, range(tokens.start, tokens.stop)[rows])
                seen = slice(own.start - whole.start, own.stop - whole.start)
                visible = (context[seen] <= lasts[rows]) & (context[seen] >= firsts[rows])
                mixed = self.attend(
                    spec, queries[rows, head].transpose(0, 1), keys[seen], values[seen], visible, own_sinks
                )
                results[rows, head] = mixed.transpose(0, 1)
                self.progress.value += 1

    def _seen_by(self, batch: Batch, spec: Attention, tokens: range) -> range:
        """The positions that some tokens of one sequence see, by what the host knows."""
        positions = self.view.of(batch.positions)
        first, last = max(0, first_visible(spec, int(positions[tokens[0]]))), int(positions[tokens[-1]])
        if (spans := batch.spans_for(spec)) is not None:
            known = self.view.of(spans)
            first, last = min(first, int(known[tokens[0], 0])), int(known[tokens[-1], 1])
        return range(first, last + 1)

    def attend(
        self,
        spec: Attention,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """Queries are [head, token, dimension]. Scores can pass float16's range, so this is in float32."""
        scores = (queries.float() @ keys.float().T).mul_(spec.score_scale)
        if spec.score_cap is not None:
            scores.div_(spec.score_cap).tanh_().mul_(spec.score_cap)
        mixed = scores.masked_fill_(~visible, -torch.inf).softmax(-1) @ values.float()
        return mixed if sinks is None else mixed * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()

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
        advance = partial(
            torch_recurrent.convolve, x, self.expand(taps, slice(None)), bias, ACTIVATIONS[activation], out
        )
        self._scan(batch, tails, advance, max(1, SLICE_ELEMENTS // taps.rows))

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
        advance = partial(torch_recurrent.delta_rule, spec, qkv, rates, decay, out)
        self._scan(batch, states, advance, torch_recurrent.CHUNK_TOKENS)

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
        advance = partial(torch_recurrent.selective_scan, spec, x, steps, decay, out)
        self._scan(batch, states, advance, torch_recurrent.CHUNK_TOKENS)

    def _scan(
        self, batch: StateBatch, states: Tensor, advance: Callable[[Tensor, slice], Tensor], most: int
    ) -> None:
        """`advance` gives the state after some tokens: up to `most`, and never past a snapshot."""
        sources, targets, snapshots = (
            self.view.of(t).tolist() for t in (batch.sources, batch.targets, batch.snapshots)
        )
        for sequence, tokens in self.sequences(batch):
            source, first = sources[sequence], tokens.start
            state = torch.zeros_like(states[0]) if source == NO_BLOCK else states[source]
            for end in range(tokens.start + 1, tokens.stop + 1):
                if (snapshot := snapshots[end - 1]) != NO_BLOCK or end in (first + most, tokens.stop):
                    state, first = advance(state, slice(first, end)), end
                    if snapshot != NO_BLOCK:
                        states[snapshot] = state
            states[targets[sequence]] = state

    def sample(self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor) -> None:
        known = SamplingRows(**{name: self.view.of(tensor) for name, tensor in vars(rows).items()})
        for row in range(self.view.bound(count)):
            if known.given_token[row] >= 0:
                token = rows.given_token[row]
            else:
                token = torch_sampling.sampled(logits[row], rows, known, row)
            out[row] = torch.where(logits[row].isfinite().all(), token, NO_TOKEN)

    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, logprobs: Logprobs) -> None:
        for row, wanted in enumerate(self.view.of(logprobs.top_logprobs)[: self.view.bound(count)].tolist()):
            if wanted >= 0:
                values, token = logits[row].log_softmax(0), tokens[row : row + 1]
                chosen = logprobs.chosen[row : row + 1]
                chosen.copy_(
                    torch.where(token == NO_TOKEN, chosen, values.index_select(0, token.clamp(min=0)))
                )
                if wanted:
                    top = logits[row].sort(descending=True, stable=True).indices[:wanted]
                    logprobs.top_tokens[row, :wanted] = top
                    logprobs.top_values[row, :wanted] = values.index_select(0, top)
