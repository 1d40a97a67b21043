"""One decoder for every family, as a sequence of ops over the table's buffers."""

from collections.abc import Mapping
from copy import copy

from torch import Tensor

from xpu_llm.backends.interface import Batch, Matrix, Ops
from xpu_llm.models.rope import fill_rope_table
from xpu_llm.spec.formats import Precision
from xpu_llm.spec.model import Attention, Dense, ModelSpec
from xpu_llm.spec.weights import layer_buffer_name, model_weights


class Decoder:
    def __init__(
        self,
        model: ModelSpec,
        precision: Precision,
        block_size: int,
        ops: Ops,
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.batch = Batch.bind(tensors, "batch")
        self.tensors = tensors
        self.matrices = {
            weight.buffer_name: Matrix(
                tensors[weight.buffer_name], weight.format, weight.rows, weight.columns
            )
            for weight in model_weights(model, precision)
            if weight.format is not None
        }
        self.caches = [tensors[layer_buffer_name(layer, "kv_cache")] for layer in range(len(model.layers))]
        self._model = model
        self._block_size = block_size
        self._ops = ops
        self._hidden = tensors["step.hidden"]
        self._scratch = tensors["scratch"]
        self._rope_tables = {rope: tensors[f"rope.{index}"] for index, rope in enumerate(model.ropes)}
        for rope, table in self._rope_tables.items():
            fill_rope_table(rope, table)

    def on(self, ops: Ops) -> "Decoder":
        """The same buffers under other ops."""
        other = copy(self)
        other._ops = ops
        return other

    def run_layers(self) -> None:
        """From the batch's tokens to their hidden states, filling the cache on the way."""
        self._ops.embed(
            self.batch.token_count, self.batch.token_ids, self.matrices["embedding"], self._hidden
        )
        for layer, (attention, dense) in enumerate(self._model.dense_attention_layers()):
            self._attend(layer, attention)
            self._feed_forward(layer, dense)

    def run_head(self, count: Tensor, rows: Tensor, logits: Tensor) -> None:
        """The logits of some rows of the latest batch."""
        hidden = self.tensors["head.hidden"]
        head = self.matrices.get("head") or self.matrices["embedding"]
        self._ops.gather_rows(count, rows, self._hidden, hidden)
        self._ops.norm(count, hidden, self.tensors["final_norm"], self._model.norm_epsilon, hidden)
        self._ops.linear(count, hidden, head, None, self._scratch, logits)

    def _attend(self, layer: int, spec: Attention) -> None:
        qkv, mixed = self._view("step.projected", spec.qkv_width), self._view("step.mixed", spec.query_width)
        cache = self.caches[layer]
        self._linear(layer, "qkv", self._norm(layer, "mixer_norm"), qkv)
        self._ops.rope_store(self.batch, spec, self._rope_tables[spec.rope], qkv, cache)
        self._ops.attention(self.batch, spec, self._block_size, qkv, cache, self._scratch, mixed)
        self._linear(layer, "output", mixed, self._hidden, accumulate=True)

    def _feed_forward(self, layer: int, spec: Dense) -> None:
        gate_up, mixed = self._view("step.projected", 2 * spec.width), self._view("step.mixed", spec.width)
        self._linear(layer, "gate_up", self._norm(layer, "feed_forward_norm"), gate_up)
        self._ops.gated_activation(self.batch.token_count, gate_up, mixed)
        self._linear(layer, "down", mixed, self._hidden, accumulate=True)

    def _norm(self, layer: int, name: str) -> Tensor:
        weight, normed = self.tensors[layer_buffer_name(layer, name)], self.tensors["step.normed"]
        self._ops.norm(self.batch.token_count, self._hidden, weight, self._model.norm_epsilon, normed)
        return normed

    def _linear(self, layer: int, name: str, x: Tensor, out: Tensor, accumulate: bool = False) -> None:
        weight = self.matrices[layer_buffer_name(layer, name)]
        bias = self.tensors.get(layer_buffer_name(layer, f"{name}_bias"))
        self._ops.linear(self.batch.token_count, x, weight, bias, self._scratch, out, accumulate)

    def _view(self, name: str, width: int) -> Tensor:
        """The front of a buffer as contiguous rows of a smaller width."""
        buffer = self.tensors[name]
        return buffer.view(-1)[: len(buffer) * width].view(-1, width)
