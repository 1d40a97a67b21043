"""A model's shape, layer by layer, whichever family it comes from."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from xpu_llm.quant.formats import StoredFormats
from xpu_llm.quant.schemes import Scheme

Activation = Literal["silu", "gelu_tanh", "sigmoid"]


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_context: int
    low_frequency_factor: float
    high_frequency_factor: float


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_context: int
    fast_rotations: float
    slow_rotations: float
    amplitude: float
    truncate: bool


@dataclass(frozen=True)
class LongScaling:
    """A request of more than `original_context` tokens has the long factors, at all of its positions."""

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_context: int
    amplitude: float


@dataclass(frozen=True)
class OtherScaling:
    """One that the engine cannot compute. It takes no more memory than the others."""

    kind: str


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | LongScaling | OtherScaling


@dataclass(frozen=True)
class Rope:
    width: int  # of the part of a head that turns
    theta: float
    scaling: RopeScaling | None = None


@dataclass(frozen=True)
class Attention:
    """Full attention, or with `window` attention to so many latest tokens, the query's included."""

    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    output_gate: bool = False  # projected after the values, and as wide as the queries
    scale_dim: float | None = None  # scores are divided by its root, instead of the head size's
    score_cap: float | None = None

    @property
    def score_scale(self) -> float:
        return float((self.scale_dim or self.head_dim) ** -0.5)

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width * (1 + self.output_gate) + 2 * self.kv_width


@dataclass(frozen=True)
class GatedDeltaNet:
    """A causal convolution and the gated delta rule. A request has a state of fixed size."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolution_channels(self) -> int:
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class MLP:
    """A gated feed-forward network."""

    width: int
    bias: bool = False


@dataclass(frozen=True)
class MoE:
    count: int
    held: int  # by one rank
    active: int
    width: int
    shared_width: int = 0
    renormalizes: bool = True  # whether the chosen experts' probabilities are made to sum to 1
    first_held: int = 0

    @property
    def held_range(self) -> range:
        return range(self.first_held, self.first_held + self.held)

    @property
    def scores(self) -> int:
        """What the router gives for a token: one for each expert, then one for the shared expert."""
        return self.count + bool(self.shared_width)


@dataclass(frozen=True)
class Layer:
    mixer: Attention | GatedDeltaNet
    feed_forward: MLP | MoE
    post_norms: bool = False
    # In a quantized checkpoint, how each part of a matrix is stored. Those without an entry are floats.
    schemes: frozenset[tuple[str, Scheme]] | None = None


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_epsilon: float
    tied_head: bool
    context_length: int
    dtype: str
    activation: Activation = "silu"
    stored: StoredFormats | None = None
    embedding_scale: float = 1
    logit_cap: float | None = None
    head_may_be_embedding: bool = False  # if the checkpoint has no other
    unsupported: tuple[str, ...] = ()  # settings that can be planned but not computed

    def __hash__(self) -> int:
        # The planner's caches hash a spec thousands of times, and all the layers would take too long.
        return hash((self.family, self.hidden_size, len(self.layers)))

    @cached_property
    def fewest_heads(self) -> int:
        """The most ranks that can each have a head in every layer."""
        return min(m.query_heads if isinstance(m, Attention) else m.value_heads for m in self.mixers)

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct position encodings, in order of first use."""
        return list(dict.fromkeys(mixer.rope for mixer in self.mixers if isinstance(mixer, Attention)))

    @cached_property
    def short_context(self) -> int | None:
        """With longrope, the most tokens that a request has under the short factors."""
        scalings = (rope.scaling for rope in self.ropes)
        return next((s.original_context for s in scalings if isinstance(s, LongScaling)), None)

    @cached_property
    def mixers(self) -> list[Attention | GatedDeltaNet]:
        """The distinct ones, in order of first use."""
        return list(dict.fromkeys(layer.mixer for layer in self.layers))
