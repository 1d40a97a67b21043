"""The ops that a backend supplies. They work on buffers that the caller owns.

An op takes its row count, positions and block tables from int32 buffers, never from Python values,
so a recorded step can be replayed on new contents. Rows past the count are left alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, make_dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor

from xpu_llm.base.sampling import SAMPLING_FIELDS
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.mamba2 import Mamba2
from xpu_llm.layers.moe import MoE
from xpu_llm.quant.formats import WeightFormat


@dataclass(frozen=True)
class Matrix:
    """Weights in the backend's own layout."""

    storage: Tensor
    format: WeightFormat
    rows: int
    columns: int
    # Of a rotated format: float32 [1 or experts, columns], a factor of every weight in that column.
    column_scales: Tensor | None = None

    def scaled(self, values: Tensor, rows: slice) -> Tensor:
        """The weights of some rows of one expert, from their codec's values."""
        if self.column_scales is None:
            return values
        expert = rows.indices(self.rows)[0] * len(self.column_scales) // self.rows
        # With a copy, since OpenCL's memory poses as the CPU's.
        return values * self.column_scales[expert].to(values.device, copy=True)


@dataclass(frozen=True)
class BufferSet:
    @classmethod
    def bind(cls, tensors: Mapping[str, Tensor], *prefixes: str) -> Self:
        """Each field is under one of the prefixes."""
        names = ((f"{prefix}.{field.name}", field.name) for field in fields(cls) for prefix in prefixes)
        return cls(**{field: tensors[name] for name, field in names if name in tensors})


@dataclass(frozen=True)
class Batch(BufferSet):
    """A step's tokens. Those of sequence s are query_starts[s] to query_starts[s + 1], in order."""

    token_count: Tensor
    positions: Tensor
    slots: Tensor  # block * block size + offset
    sequence_count: Tensor
    query_starts: Tensor
    block_tables: Tensor  # the entries before a window may name any block
    # int32 [token, 2]: the first and the last position of its span, which only attention with `has_spans`
    # reads. Neither falls within a sequence, and all keys of a span are in the cache by then.
    spans: Tensor | None = None

    def spans_for(self, spec: Attention) -> Tensor | None:
        if spec.has_spans and self.spans is None:
            raise ValueError("this attention has spans, but its batch has none")
        return self.spans if spec.has_spans else None


NO_BLOCK = -1


@dataclass(frozen=True)
class StateBatch(BufferSet):
    """A step's sequences as in `Batch`, with the blocks of their recurrent states.

    No block is written twice in a step, and one that is written is read by no other sequence.
    """

    token_count: Tensor
    sequence_count: Tensor
    query_starts: Tensor
    sources: Tensor  # by sequence: the state before its tokens; NO_BLOCK: zeros
    targets: Tensor  # by sequence: for the state after them
    snapshots: Tensor  # by token: for the state after it, or NO_BLOCK


@dataclass(frozen=True)
class BlockCopies(BufferSet):
    """Pairs of blocks. No target occurs twice."""

    count: Tensor
    source_blocks: Tensor
    target_blocks: Tensor


if TYPE_CHECKING:

    class _SamplingFields(BufferSet):
        def __getattr__(self, name: str) -> Tensor: ...
else:
    _SamplingFields = make_dataclass("_SamplingFields", SAMPLING_FIELDS, bases=(BufferSet,), frozen=True)


@dataclass(frozen=True)
class SamplingRows(_SamplingFields):
    """With each of `SAMPLING_FIELDS`. A row gets its bias, penalties and mask, and then each cut in turn."""

    uniform: Tensor  # in [0, 1): where to cut the kept probabilities, summed in token order
    history: Tensor
    history_length: Tensor  # 0: no penalties
    prompt_length: Tensor
    given_token: Tensor  # if not negative, the result, as when a prompt is scored
    bias_count: Tensor  # how many of a row's next two hold
    bias_tokens: Tensor  # none occurs twice
    bias_values: Tensor
    has_mask: Tensor
    mask: Tensor  # bit t % 32 of word t // 32 is set if token t may be chosen; at least one may


@dataclass(frozen=True)
class Logprobs(BufferSet):
    """Log-probabilities under the model's own distribution, before any sampling setting."""

    top_logprobs: Tensor  # how many top tokens a row wants; negative: not even `chosen`
    chosen: Tensor
    top_tokens: Tensor
    top_values: Tensor


NO_TOKEN = -1  # sampled from a row whose logits are not all finite


class Ops(ABC):
    """A cache is [planes, KV heads, slots, head size] in any inner order. In 8-bit floats, what is too large
    becomes the largest. In int8 each key and value has two more bytes, for a bfloat16 scale: its
    largest size over 127. int16, which only the CPU takes, has one more element: its length over 32,000.

    Where an op says so, an operand may be some columns of wider rows.
    """

    def between(self, action: Callable[[], object]) -> None:
        """Work of the host's, such as a collective, in its place among the ops. It divides a recording."""
        action()

    @abstractmethod
    def embed(
        self, count: Tensor, token_ids: Tensor, table: Matrix, out: Tensor, scale: float = 1, first: int = 0
    ) -> None:
        """The table has the tokens from `first` on. For a token that it lacks, `out` is left alone."""

    @abstractmethod
    def gather_rows(
        self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor, accumulate: bool = False
    ) -> None:
        """x[indices], written to `out` or added to it. A negative index leaves its row of `out` alone.

        `x` has any number of rows, may be columns, and may be float32 whatever `out` is.
        """

    @abstractmethod
    def pool_rows(self, count: Tensor, starts: Tensor, ends: Tensor, x: Tensor, out: Tensor) -> None:
        """out[r] is the mean of x[starts[r] : ends[r]], or zero if that is empty. `out` may be float32."""

    @abstractmethod
    def gather_columns(self, count: Tensor, indices: Tensor, x: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def norm(
        self, count: Tensor, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, accumulate: bool = False
    ) -> None:
        """RMS norm of each stretch of a row as long as `weight`. `out` may be `x`; both may be columns."""

    @abstractmethod
    def layer_norm(
        self, count: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor
    ) -> None:
        """Of whole rows, with a float32 weight and bias. `out` may be `x`."""

    @abstractmethod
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
        """x @ weight.T + bias, written to `out` or added to it; `out` may be columns.

        Integer formats may round x to 8 bits. A rotated one does so after x has gone through its column
        scales, and each group through the Hadamard transform.
        """

    @abstractmethod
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
        """LoRA: out[t] += x[t] @ down[a, :r].T @ up[a, :r], with a = adapters[t] and r = ranks[a].

        A token whose adapter is negative has none. `down` and `up` are plain contiguous tensors of one float
        type, which need not be that of `x`. `out` may be columns.
        """

    @abstractmethod
    def activate(self, count: Tensor, x: Tensor, activation: Activation, out: Tensor) -> None:
        """`out` may be `x`."""

    @abstractmethod
    def clamp(self, count: Tensor, x: Tensor, bounds: Tensor, out: Tensor) -> None:
        """`bounds` is float32: the least and the largest value. `out` may be `x`; both may be columns."""

    @abstractmethod
    def gated_activation(
        self, count: Tensor, gate: Tensor, up: Tensor, activation: Activation, out: Tensor
    ) -> None:
        """activation(gate) * up. Both may be columns, `gate` also a single one. `out` may be `up`."""

    @abstractmethod
    def soft_cap(self, count: Tensor, logits: Tensor, cap: float) -> None:
        """cap * tanh(logits / cap), in place."""

    @abstractmethod
    def add(self, count: Tensor, x: Tensor, out: Tensor) -> None:
        """Adds `x`, which is float32, to `out`."""

    @abstractmethod
    def scale(self, count: Tensor, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """x * weight, which has one entry or one for each column. `out` may be `x`."""

    @abstractmethod
    def multiply_heads(
        self, count: Tensor, x: Tensor, weight: Matrix, heads: int, rows: int, scratch: Tensor, out: Tensor
    ) -> None:
        """Multiplies the first columns of each head by its own `rows` of a float matrix.

        If a head of `out` is longer than those, it goes on with the next columns of `x`.
        `out` may be columns. Each head has as many rows of the matrix, perhaps with unused ones at their end.
        """

    @abstractmethod
    def route(
        self, count: Tensor, x: Tensor, spec: MoE, offsets: Tensor | None, scales: Tensor | None, out: Tensor
    ) -> None:
        """From a router's logits to the weights of each token's best experts. The others get -inf.

        An expert's share is the sigmoid or the softmax of the scaled logits. The best have the largest logit,
        or with `offsets` the largest share plus offset. They come from the groups whose best two sum highest.
        A weight is the share, perhaps over the chosen ones' sum and the epsilon, times the factor and scale.
        """

    @abstractmethod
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
        """Adds to `out` the networks of each token's best experts, weighted by the softmax of their scores.

        With a routing, the scores are the weights. A bias has an entry for each row of its matrix.
        The experts share any column scales of `gate_up`, and each has its own of `down`.
        Among equals the lowest expert is the best. Experts that are not held add nothing.
        Each held one has as many rows of a matrix, perhaps with unused ones at their end.
        """

    @abstractmethod
    def rope_store(self, batch: Batch, spec: Attention, cos_sin: Tensor, qkv: Tensor, cache: Tensor) -> None:
        """Rotates queries and keys in place, and stores keys and values in their slots.

        A row of `cos_sin` holds a position's cosines, its sines, and any factor for its queries. Within
        the rope's width, dimension i pairs with i + half, unless it is interleaved.

        For an int8 cache of two planes, queries and keys then go through the orthonormal Walsh-Hadamard
        transform, in stretches of the largest power of two that divides the head's size. That keeps their
        products, and spreads out the few large dimensions that would otherwise set a key's scale.
        """

    @abstractmethod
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
        """Causal attention of the queries in `qkv` over their sequences' cached keys and values.

        With `has_spans`, a token sees from the start of its span or its window, whichever comes first, to the
        end of its span.
        """

    @abstractmethod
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
        """The activation of each channel's causal convolution. `x` may be columns.

        `taps` is float32 [channel, tap], the oldest first. A block of `tails` has the latest inputs.
        """

    @abstractmethod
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
        """The gated delta rule (Yang et al., 2024), on queries and keys that it brings to unit length.

        A row of `rates` has each head's b, then its a; `decay` has each one's log rate, then its offset.
        A token scales the state by exp(-exp(log rate) * softplus(a + offset)), and moves what it holds for
        the key sigmoid(b) of the way to the value. `states` is [block, head, ...] in any inner order.
        """

    @abstractmethod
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
        """Mamba-2's scan. A row of `x` has the values, the keys and the queries. `steps` may be columns.

        `decay` has each head's log rate, its offset and its skip. With step = softplus(steps + offset),
        a token scales the state by exp(-exp(log rate) * step), and adds key * value * step. Its result is
        what the query reads, plus skip * value. `states` is as for `delta_rule`.
        """

    @abstractmethod
    def sample(
        self, count: Tensor, logits: Tensor, rows: SamplingRows, scratch: Tensor, out: Tensor
    ) -> None: ...

    @abstractmethod
    def log_probabilities(self, count: Tensor, logits: Tensor, tokens: Tensor, logprobs: Logprobs) -> None:
        """Top logprobs come best first, the lowest token among equals. Rows of NO_TOKEN are skipped."""


OP_NAMES = Ops.__abstractmethods__
