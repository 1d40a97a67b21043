"""What a layer's forward pass works with: the ops, the step's buffers, and that layer's weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from xpu_llm.backends.ops import Batch, Ops, StateBatch
from xpu_llm.base.run import Limits
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.layers.caches import PagedCache, StateCache
from xpu_llm.layers.kind import Activation, LayerKind
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import layer_buffer_name
from xpu_llm.models.slabs import Slab
from xpu_llm.spec.shards import ModelShard

if TYPE_CHECKING:
    from xpu_llm.models.offload.experts import CpuExperts


@dataclass(frozen=True)
class ForwardContext:
    shard: ModelShard
    limits: Limits
    ops: Ops
    tensors: Mapping[str, Tensor]
    stacks: Mapping[str, list[Slab]]  # each matrix of a layer, with all the pieces that it is held in
    communicator: Communicator | None
    count: Tensor
    hidden: Tensor
    normed: Tensor
    scratch: Tensor
    layer: int = 0
    # By matrix: each part that has adapters, with its rows.
    adapted: Mapping[str, list[tuple[str, slice]]] = field(default_factory=dict)
    cpu_experts: "CpuExperts | None" = None

    @property
    def activation(self) -> Activation:
        return self.shard.model.activation

    @property
    def is_first_rank(self) -> bool:
        """Of its stage. Only that one keeps the old states and adds a bias, so the sum has both once."""
        return self.shard.place == 0

    def tensor(self, name: str, layer: int | None = None) -> Tensor:
        return self.tensors[layer_buffer_name(self.layer if layer is None else layer, name)]

    def optional_tensor(self, name: str) -> Tensor | None:
        return self.tensors.get(layer_buffer_name(self.layer, name))

    def slabs(self, name: str) -> list[Slab]:
        return self.stacks[layer_buffer_name(self.layer, name)]

    def buffers(self, kind: LayerKind) -> list[Tensor]:
        return [self._view(name, buffer.width) for name, buffer in kind.buffers().items()]

    def batch(self, cache: PagedCache) -> Batch:
        return Batch.bind(self.tensors, "batch", cache.name)

    def state_batch(self, cache: StateCache) -> StateBatch:
        return StateBatch.bind(self.tensors, "batch", cache.name)

    def rope_table(self, rope: Rope) -> tuple[Tensor, Tensor]:
        """And each token's row in it."""
        rows = self.tensors.get("batch.rope_rows", self.tensors["batch.positions"])
        return self.tensors[f"rope.{self.shard.model.ropes.index(rope)}"], rows

    def norm(
        self, name: str, x: Tensor, out: Tensor, accumulate: bool = False, epsilon: float | None = None
    ) -> None:
        self.ops.norm(
            self.count, x, self.tensor(name), epsilon or self.shard.model.norm_epsilon, out, accumulate
        )

    def layer_norm(self, weight: Tensor, bias: Tensor) -> None:
        """Of the hidden states, in place."""
        self.ops.layer_norm(self.count, self.hidden, weight, bias, self.shard.model.norm_epsilon, self.hidden)

    def linear(
        self, name: str, x: Tensor, out: Tensor, accumulate: bool = False, biased: bool = True
    ) -> None:
        bias = self.optional_tensor(f"{name}_bias") if biased else None
        for held, matrix, order, _ in self.slabs(name):
            own_x, rows = x, slice(held.start, held.stop)
            if order is not None:
                self.ops.gather_columns(self.count, order, x, own_x := self._view("reordered", len(order)))
            own_bias = None if bias is None else bias[rows]
            self.ops.linear(self.count, own_x, matrix, own_bias, self.scratch, out[:, rows], accumulate)
        for part, rows in self.adapted.get(layer_buffer_name(self.layer, name), ()):
            ranks, down, up = (self.tensor(f"lora.{part}.{own}") for own in ("ranks", "down", "up"))
            adapters = self.tensors["batch.adapters"]
            self.ops.add_low_rank(self.count, adapters, x, ranks, down, up, self.scratch, out[:, rows])

    def add(self, name: str, x: Tensor | None, post_norm: str | None, is_whole: bool = False) -> None:
        """Projects a block's result onto the hidden states.

        Without `x`, this rank has no part in it. With `is_whole`, it has all, as each other rank does.
        """
        out, leads = self.normed if post_norm else self.hidden, is_whole or self.is_first_rank
        if x is None:
            self.clear(out)
        else:
            self.linear(name, x, out, leads and not post_norm, biased=leads)
        if not is_whole:
            self.all_reduce(out)
        if post_norm:
            self.norm(post_norm, out, self.hidden, True, self.shard.model.post_norm_epsilon)

    def all_reduce(self, rows: Tensor) -> None:
        if self.shard.parallel.tensor > 1:
            self.communicate(Communicator.all_reduce, self.count, rows)

    def clear(self, rows: Tensor) -> None:
        self.ops.between(lambda: rows[: int(self.count)].zero_())

    def communicate(self, collective: Callable[..., None], *operands: Tensor) -> None:
        self.ops.between(lambda: collective(self.communicator, *operands))

    def _view(self, name: str, width: int) -> Tensor:
        return front(self.tensors[f"step.{name}"], width)


def front(buffer: Tensor, width: int) -> Tensor:
    """The front of a buffer as contiguous rows of a smaller width."""
    return buffer.view(-1)[: len(buffer) * width].view(len(buffer), width)
