"""One decoder for every family, as a sequence of ops over the table's buffers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from xpu_llm.backends.ops import Batch, Ops, StateBatch
from xpu_llm.base.run import Limits
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.layers.cuts import scaled
from xpu_llm.layers.per_layer_input import PerLayerInput
from xpu_llm.layers.weight import Weight, layer_buffer_name, rows_before
from xpu_llm.models.context import ForwardContext
from xpu_llm.models.rope import fill_rope_table
from xpu_llm.models.slabs import Slab, bind_slabs
from xpu_llm.spec.shards import ModelShard
from xpu_llm.spec.weights import shard_weights


class Decoder:
    def __init__(
        self,
        shard: ModelShard,
        limits: Limits,
        ops: Ops,
        tensors: Mapping[str, Tensor],
        communicator: Communicator | None = None,
        stacks: Mapping[str, list[Slab]] | None = None,
    ) -> None:
        """`communicator` is for a rank of several. With `stacks`, the caller sees to the weights."""
        self.model, self.shard, self.limits, self.tensors = shard.model, shard, limits, tensors
        self.batches: dict[Cache, Batch | StateBatch] = {
            cache: (Batch if isinstance(cache, PagedCache) else StateBatch).bind(tensors, "batch", cache.name)
            for cache in self.model.caches(limits)
        }
        self.slabs: dict[str, list[Slab]] = {}  # by weight
        self.run_cpu_layers: Callable[[], None] | None = None  # those that are offloaded whole
        step = (
            tensors["batch.token_count"],
            tensors["step.hidden"],
            tensors["step.normed"],
            tensors["scratch"],
        )
        if stacks is None:
            stacks = self._bind()
            self.fill_constants(shard_weights(shard))
        self.context = ForwardContext(
            shard, limits, ops, tensors, stacks, communicator, *step, adapted=_adapted(shard)
        )
        for index, rope in enumerate(self.model.ropes):
            fill_rope_table(rope, tensors[f"rope.{index}"])

    def fill_constants(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if weight.constant is not None:
                values = torch.full((weight.rows,), weight.constant, dtype=torch.float32)
                self.tensors[weight.buffer_name].copy_(values)

    def on(self, ops: Ops) -> "Decoder":
        """The same buffers under other ops."""
        other = copy(self)
        other.context = replace(self.context, ops=ops)
        return other

    def cache_tensors(self, cache: Cache) -> list[tuple[Tensor, bool]]:
        """Each with whether it is offloaded."""
        return [
            (self.tensors[layer_buffer_name(index, name)], layer.is_on_cpu)
            for index, layer in self.shard.layers.items()
            if layer.mixer.cache(self.limits) == cache
            for name in layer.mixer.cache_names
        ]

    def own_tokens(self, token_ids: Sequence[int]) -> Sequence[int]:
        """As rows of this rank's part of the embedding."""
        if self.shard.parallel.tensor == 1:
            return token_ids
        own = self.shard.vocabulary
        return [token - own.start if token in own else len(own) for token in token_ids]

    def embed(self, count: Tensor, token_ids: Tensor, out: Tensor) -> None:
        self._look_up("embedding", self.model.embedding_scale, count, token_ids, out)
        if self.model.norms_embedding:
            self.context.ops.norm(count, out, self.tensors["embedding_norm"], self.model.norm_epsilon, out)

    def embed_batch(self) -> None:
        self.embed(self.context.count, self.tensors["batch.token_ids"], self.context.hidden)
        self._place_images(0)
        if self.model.encoder:
            self._add_encoder_inputs()
        if per_layer := self.model.per_layer_input:
            self._embed_per_layer(per_layer)

    def run_layers(self) -> None:
        """From the batch's tokens to their hidden states, filling the caches on the way."""
        context, per_layer = self.context, self.model.per_layer_input
        carried = [context.hidden, *(context.buffers(per_layer)[-1:] if per_layer else ())]
        if self.shard.first:
            self.embed_batch()
        for rows in () if self.shard.first else carried:
            context.communicate(Communicator.recv, context.count, rows)
        if self.run_cpu_layers is not None:
            context.ops.between(self.run_cpu_layers)
        for index, layer in self.shard.layers.items():
            if not (layer.is_on_cpu or layer.is_mtp):
                self.run_layer(index)
                self._place_images(index + 1)
        for rows in () if self.shard.last else carried:
            context.communicate(Communicator.send, context.count, rows)

    def run_layer(self, index: int) -> None:
        self.shard.layers[index].forward(replace(self.context, layer=index))

    def norm_all(self) -> None:
        """Turns the latest batch's hidden states into final ones, in place."""
        context, weight = self.context, self.tensors["final_norm"]
        context.ops.norm(context.count, context.hidden, weight, self.model.norm_epsilon, context.hidden)

    def run_head(self, count: Tensor, rows: Tensor, logits: Tensor) -> None:
        """The logits of some rows of the latest batch. Of several ranks, the one that samples gets them."""
        context, ops, hidden = self.context, self.context.ops, self.tensors["head.hidden"]
        ops.gather_rows(count, rows, context.hidden, hidden)
        ops.norm(count, hidden, self.tensors["final_norm"], self.model.norm_epsilon, hidden)
        self.project(count, hidden, logits)

    def project(self, count: Tensor, hidden: Tensor, logits: Tensor) -> None:
        """From final hidden states to their logits."""
        context, ops = self.context, self.context.ops
        own = self.tensors.get("head.own_logits", logits)
        for tokens, matrix, *_ in self.slabs.get("head") or self.slabs["embedding"]:
            ops.linear(count, hidden, matrix, None, context.scratch, own[:, tokens.start : tokens.stop])
        if self.model.logit_cap is not None:
            ops.soft_cap(count, own, self.model.logit_cap)
        if own is not logits:
            context.communicate(Communicator.gather, count, own, logits)

    def _place_images(self, depth: int) -> None:
        """A tower's first output replaces embeddings. Any others are added after the first layers."""
        if self.model.vision and self.shard.first and depth <= self.model.vision.deepstack:
            context, rows = (
                self.context,
                self.tensors["step.images"].split(self.model.hidden_size, dim=1)[depth],
            )
            context.ops.gather_rows(
                context.count, self.tensors["batch.image_rows"], rows, context.hidden, depth > 0
            )

    def _add_encoder_inputs(self) -> None:
        context, ops, tensors = self.context, self.context.ops, self.tensors
        for table, rows in (("positions", "batch.position_rows"), ("token_types", "batch.token_types")):
            ops.embed(context.count, tensors[rows], self.slabs[table][0].matrix, context.normed)
            ops.gather_rows(
                context.count, tensors["batch.rows"], context.normed, context.hidden, accumulate=True
            )
        context.layer_norm(tensors["embedding_norm"], tensors["embedding_norm_bias"])

    def _embed_per_layer(self, kind: PerLayerInput) -> None:
        """A second table's rows, plus a projection of the first's."""
        context, ops, count = self.context, self.context.ops, self.context.count
        (projected, _, inputs), (projection,) = context.buffers(kind), self.slabs["per_layer_projection"]
        self._look_up("per_layer_embedding", kind.width**0.5, count, self.tensors["batch.token_ids"], inputs)
        ops.linear(count, context.hidden, projection.matrix, None, context.scratch, projected)
        epsilon = self.model.norm_epsilon * self.model.hidden_size  # in place of a factor before the norm
        ops.norm(count, projected, self.tensors["per_layer_norm"], epsilon, inputs, accumulate=True)

    def _look_up(self, table: str, scale: float, count: Tensor, token_ids: Tensor, out: Tensor) -> None:
        for tokens, matrix, *_ in self.slabs[table]:
            self.context.ops.embed(count, token_ids, matrix, out, scale, tokens.start)
        self.context.all_reduce(out)

    def _bind(self) -> dict[str, list[Slab]]:
        stacks: dict[str, list[Slab]] = {}
        for weight in (weight for weight in shard_weights(self.shard) if weight.format is not None):
            own = self.slabs[weight.buffer_name] = bind_slabs(
                weight, self.limits.max_allocation_bytes, self.tensors
            )
            stack = stacks.setdefault(weight.stack_name, [])
            stack += (slab._replace(rows=scaled(slab.rows, 1, weight.first_row)) for slab in own)
        return stacks


def _adapted(shard: ModelShard) -> dict[str, list[tuple[str, slice]]]:
    found: dict[str, list[tuple[str, slice]]] = {}
    for weight in shard_weights(shard) if shard.model.adapters else ():
        ranks = {} if weight.layer is None else dict(shard.layers[weight.layer].low_ranks)
        for part in (part for part in weight.parts if part in ranks):
            first = rows_before(weight.stack.parts, part)
            found.setdefault(weight.stack_name, []).append((part, slice(first, first + weight.parts[part])))
    return found
