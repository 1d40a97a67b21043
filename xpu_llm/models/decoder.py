"""One decoder for every family, as a sequence of ops over the table's buffers."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace

from torch import Tensor

from xpu_llm.backends.interface import Batch, Ops, StateBatch
from xpu_llm.base.run import Limits
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.layers.caches import Cache, PagedCache, StateCache, cache_of, caches
from xpu_llm.models.rope import fill_rope_table
from xpu_llm.models.slabs import Slab, bind_slabs
from xpu_llm.spec.model import Attention, GatedDeltaNet, MoE
from xpu_llm.spec.shards import ModelShard
from xpu_llm.spec.weights import Weight, layer_buffer_name, shard_weights


class Decoder:
    def __init__(
        self,
        shard: ModelShard,
        limits: Limits,
        ops: Ops,
        tensors: Mapping[str, Tensor],
        communicator: Communicator | None = None,
    ) -> None:
        """`communicator` is for a rank of several."""
        self.model, self.shard, self.limits, self.tensors = (
            (model := shard.model),
            shard,
            limits,
            tensors,
        )
        self._communicator = communicator
        self.batches: dict[Cache, Batch | StateBatch] = {
            cache: (Batch if isinstance(cache, PagedCache) else StateBatch).bind(tensors, "batch", cache.name)
            for cache in caches(model, limits)
        }
        self.slabs = {
            weight.buffer_name: bind_slabs(weight, limits.max_allocation_bytes, tensors)
            for weight in shard_weights(shard)
            if weight.format is not None
        }
        self._pieces: dict[str, list[Weight]] = defaultdict(list)
        for weight in shard_weights(shard):
            self._pieces[replace(weight.stack, layer=weight.layer).buffer_name].append(weight)
        self._ops = ops
        self._count = tensors["batch.token_count"]
        self._hidden, self._normed = tensors["step.hidden"], tensors["step.normed"]
        self._scratch = tensors["scratch"]
        self._rope_tables = {rope: tensors[f"rope.{index}"] for index, rope in enumerate(model.ropes)}
        for rope, table in self._rope_tables.items():
            fill_rope_table(rope, table)

    def on(self, ops: Ops) -> "Decoder":
        """The same buffers under other ops."""
        other = copy(self)
        other._ops = ops
        return other

    def cache_tensors(self, cache: Cache) -> list[Tensor]:
        names = ("state", "convolution_tail") if isinstance(cache, StateCache) else ("kv_cache",)
        return [
            self._tensor(index, name)
            for index, layer in self.shard.layers.items()
            if cache_of(layer.mixer, self.limits) == cache
            for name in names
        ]

    def embed(self, count: Tensor, token_ids: Tensor, out: Tensor) -> None:
        for tokens, table in self.slabs["embedding"]:
            self._ops.embed(count, token_ids, table, out, self.model.embedding_scale, tokens.start)

    def run_layers(self) -> None:
        """From the batch's tokens to their hidden states, filling the caches on the way."""
        if self.shard.first:
            self.embed(self._count, self.tensors["batch.token_ids"], self._hidden)
            self._sum(self._hidden)
        else:
            self._link(Communicator.recv, self._count, self._hidden)
        for index in self.shard.layers:
            self.run_layer(index)
        if not self.shard.last:
            self._link(Communicator.send, self._count, self._hidden)

    def run_layer(self, index: int) -> None:
        layer = self.shard.layers[index]
        self._norm(index, "mixer_norm", self._hidden, self._normed)
        if isinstance(layer.mixer, Attention):
            self._add(index, "output", self._attend(index, layer.mixer), "mixer_post_norm")
        else:
            self._add(index, "state_output", self._recur(index, layer.mixer), "mixer_post_norm")
        self._norm(index, "feed_forward_norm", self._hidden, self._normed)
        if isinstance(network := layer.feed_forward, MoE):
            self._experts(index, network)
        else:
            mixed = self._activate(index, network.width) if network.width else None
            self._add(index, "down", mixed, "feed_forward_post_norm")

    def run_head(self, count: Tensor, rows: Tensor, logits: Tensor) -> None:
        """The logits of some rows of the latest batch. Of several ranks, the one that samples gets them."""
        hidden = self.tensors["head.hidden"]
        head = self.slabs.get("head") or self.slabs["embedding"]
        self._ops.gather_rows(count, rows, self._hidden, hidden)
        self._ops.norm(count, hidden, self.tensors["final_norm"], self.model.norm_epsilon, hidden)
        own = self.tensors.get("head.own_logits", logits)
        for tokens, matrix in head:
            self._ops.linear(count, hidden, matrix, None, self._scratch, own[:, tokens.start : tokens.stop])
        if self.model.logit_cap is not None:
            self._ops.soft_cap(count, own, self.model.logit_cap)
        if own is not logits:
            self._link(Communicator.gather, count, own, logits)

    def _attend(self, layer: int, spec: Attention) -> Tensor:
        qkv, mixed = self._view("step.projected", spec.qkv_width), self._view("step.mixed", spec.query_width)
        batch, cache = self.batches[cache_of(spec, self.limits)], self._tensor(layer, "kv_cache")
        assert isinstance(batch, Batch)
        self._linear(layer, "qkv", self._normed, qkv)
        if spec.qk_norm:
            queries, keys = qkv[:, : spec.query_width], qkv[:, spec.query_width :][:, : spec.kv_width]
            self._norm(layer, "query_norm", queries, queries)
            self._norm(layer, "key_norm", keys, keys)
        in_table = replace(batch, positions=self.tensors.get("batch.rope_rows", batch.positions))
        self._ops.rope_store(in_table, spec, self._rope_tables[spec.rope], qkv, cache)
        self._ops.attention(batch, spec, self.limits.block_size, qkv, cache, self._scratch, mixed)
        if spec.output_gate:
            self._ops.gated_activation(self._count, qkv[:, -spec.query_width :], mixed, "sigmoid", mixed)
        return mixed

    def _recur(self, layer: int, spec: GatedDeltaNet) -> Tensor:
        channels, batch = spec.convolution_channels, self.batches[cache_of(spec, self.limits)]
        assert isinstance(batch, StateBatch)
        projected = self._view("step.projected", channels + spec.value_width)
        qkv, rates = self._view("step.convolved", channels), self._view("step.rates", 2 * spec.value_heads)
        mixed = self._view("step.mixed", spec.value_width)
        self._linear(layer, "state_input", self._normed, projected)
        self._linear(layer, "state_rates", self._normed, rates)
        ((_, taps),), tails = self._slabs(layer, "convolution"), self._tensor(layer, "convolution_tail")
        self._ops.convolve(batch, projected[:, :channels], taps, tails, qkv)
        decay, states = self._tensor(layer, "state_decay"), self._tensor(layer, "state")
        self._ops.delta_rule(batch, spec, qkv, rates, decay, states, mixed)
        self._norm(layer, "state_norm", mixed, mixed)
        self._ops.gated_activation(self._count, projected[:, channels:], mixed, "silu", mixed)
        return mixed

    def _activate(self, layer: int, width: int) -> Tensor:
        gate_up, mixed = self._view("step.projected", 2 * width), self._view("step.mixed", width)
        self._linear(layer, "gate_up", self._normed, gate_up)
        gate, up = gate_up[:, :width], gate_up[:, width:]
        self._ops.gated_activation(self._count, gate, up, self.model.activation, mixed)
        return mixed

    def _experts(self, layer: int, spec: MoE) -> None:
        scores = self._view("step.scores", spec.scores)
        self._linear(layer, "router", self._normed, scores)
        if self.shard.place:
            self._clear(self._hidden)
        if spec.held:
            self._routed_experts(layer, spec, scores)
        if spec.shared_width:
            mixed = self._activate(layer, spec.shared_width)
            self._ops.gated_activation(self._count, scores[:, -1:], mixed, "sigmoid", mixed)
            self._linear(layer, "down", mixed, self._hidden, accumulate=True)
        self._sum(self._hidden)

    def _routed_experts(self, layer: int, spec: MoE, scores: Tensor) -> None:
        ups, downs = self._slabs(layer, "experts_gate_up"), self._slabs(layer, "experts_down")
        stride = ups[-1].rows.stop // spec.held
        for (rows, gate_up), (_, down) in zip(ups, downs, strict=True):
            some = replace(spec, first_held=spec.first_held + rows.start // stride, held=len(rows) // stride)
            operands = self._count, self._normed, scores, some, self.model.activation
            self._ops.experts(*operands, gate_up, down, self._scratch, self._hidden)

    def _add(self, layer: int, name: str, x: Tensor | None, post_norm: str) -> None:
        """Projects a block's result onto the hidden states. Without `x`, this rank has no part in the block.

        Only the first of a stage's ranks keeps the old states and adds the bias, so their sum has both once.
        """
        has_post_norm, is_first = self.model.layers[layer].post_norms, self.shard.place == 0
        out = self._normed if has_post_norm else self._hidden
        if x is None:
            self._clear(out)
        else:
            self._linear(layer, name, x, out, accumulate=is_first and not has_post_norm, biased=is_first)
        self._sum(out)
        if has_post_norm:
            self._norm(layer, post_norm, out, self._hidden, accumulate=True)

    def _sum(self, rows: Tensor) -> None:
        if self.shard.parallel.tensor > 1:
            self._link(Communicator.all_reduce, self._count, rows)

    def _clear(self, rows: Tensor) -> None:
        self._ops.between(lambda: rows[: int(self._count)].zero_())

    def _link(self, collective: Callable[..., None], *operands: Tensor) -> None:
        self._ops.between(lambda: collective(self._communicator, *operands))

    def _norm(self, layer: int, name: str, x: Tensor, out: Tensor, accumulate: bool = False) -> None:
        self._ops.norm(self._count, x, self._tensor(layer, name), self.model.norm_epsilon, out, accumulate)

    def _linear(
        self, layer: int, name: str, x: Tensor, out: Tensor, accumulate: bool = False, biased: bool = True
    ) -> None:
        bias = self.tensors.get(layer_buffer_name(layer, f"{name}_bias")) if biased else None
        for piece in self._pieces[layer_buffer_name(layer, name)]:
            own_x = x
            if piece.is_permuted:
                own_x = self._view("step.reordered", piece.columns)
                self._ops.gather_columns(self._count, self.tensors[piece.order_name], x, own_x)
            for held, matrix in self.slabs[piece.buffer_name]:
                rows = slice(piece.first_row + held.start, piece.first_row + held.stop)
                own_bias = None if bias is None else bias[rows]
                self._ops.linear(
                    self._count, own_x, matrix, own_bias, self._scratch, out[:, rows], accumulate
                )

    def _tensor(self, layer: int, name: str) -> Tensor:
        return self.tensors[layer_buffer_name(layer, name)]

    def _slabs(self, layer: int, name: str) -> list[Slab]:
        return self.slabs[layer_buffer_name(layer, name)]

    def _view(self, name: str, width: int) -> Tensor:
        """The front of a buffer as contiguous rows of a smaller width."""
        buffer = self.tensors[name]
        return buffer.view(-1)[: len(buffer) * width].view(-1, width)
