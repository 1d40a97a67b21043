"""What the planner, the loader and the decoder ask of a layer's mixer or feed-forward network."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Self, TypeAlias

from xpu_llm.base.run import Limits
from xpu_llm.layers.caches import Cache
from xpu_llm.layers.cuts import ColumnCuts, RowCuts
from xpu_llm.layers.rope import Rope
from xpu_llm.layers.weight import Weight
from xpu_llm.quant.formats import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor

    from xpu_llm.models.context import ForwardContext
    from xpu_llm.spec.backends import BackendTraits

# These lie above this package, or in torch.
Context: TypeAlias = "ForwardContext"
Traits: TypeAlias = "BackendTraits"
TokenRows: TypeAlias = "Tensor"

Activation = Literal["silu", "gelu_tanh", "sigmoid", "relu", "identity", "gelu"]
CacheBuffer = tuple[tuple[int, ...], str]  # its shape and dtype


class StepBuffer(NamedTuple):
    """It has a row for each token. Layers take turns with those of one name."""

    width: int
    dtype: str | None = None  # None: that of the activations


class LayerKind(ABC):
    """A frozen dataclass that imports no torch."""

    ops: ClassVar[tuple[str, ...]]  # that `forward` calls

    @abstractmethod
    def weights(self, hidden: int, format: WeightFormat, floats: WeightFormat) -> Iterator[Weight]:
        """With all that can be quantized in `format`."""

    @abstractmethod
    def shard(self, ranks: int, place: int, format: WeightFormat) -> tuple[Self, RowCuts, ColumnCuts]: ...

    @abstractmethod
    def buffers(self) -> dict[str, StepBuffer]: ...

    @abstractmethod
    def forward(self, context: Context, post_norm: str | None) -> None:
        """Reads `context.normed`, and adds its result to the hidden states."""

    def store(self, context: Context) -> None:
        """Only the part of `forward` that fills its cache. The mixer of an MTP head has it."""
        raise NotImplementedError

    def cache(self, limits: Limits) -> Cache | None:
        return None

    def cache_buffers(self, limits: Limits, kv_dtype: str, dtype: str, traits: Traits) -> list[CacheBuffer]:
        return []

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        return 0

    def scratch_bytes(self, hidden: int, dtype: str, limits: Limits, traits: Traits) -> int:
        """For its ops other than `linear`."""
        return 0

    def calibration_floats(self, hidden: int, sequences: int, length: int) -> int:
        """What the quantizer keeps of its inputs, beyond what it does for any matrix."""
        return 0

    @property
    def cache_names(self) -> tuple[str, ...]:
        """Of the buffers in `cache_buffers`."""
        return ()

    @property
    def cache_layer(self) -> int | None:
        """The earlier layer whose cache it reads, if it has none of its own."""
        return None

    @property
    def operand_sizes(self) -> tuple[int, int]:
        """Its widest row and its attention's head size, by which an op's temporaries are bounded."""
        return max((buffer.width for buffer in self.buffers().values()), default=0), 0

    @property
    def label(self) -> str:
        """What tells its kernels apart, where an op takes it as an operand."""
        return ""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return ()

    @property
    def most_ranks(self) -> int:
        return sys.maxsize

    @property
    def fused_heads(self) -> int:
        """Into how many runs a checkpoint cuts the parts of a module that alternate by head."""
        return 1

    @property
    def held_range(self) -> range:
        """Of its experts."""
        return range(0)
