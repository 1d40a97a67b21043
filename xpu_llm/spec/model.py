"""A model's shape, layer by layer, whichever family it comes from."""

from dataclasses import dataclass
from functools import cached_property

from xpu_llm.spec.formats import StoredFormats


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
class OtherScaling:
    """One that the engine cannot compute. It takes no more memory than the others."""

    kind: str


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | OtherScaling


@dataclass(frozen=True)
class Rope:
    width: int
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
    output_gate: bool = False  # projected beside the queries, and as wide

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
class RecurrentState:
    """A mixer that keeps a state of fixed size per request instead of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolution_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True)
class Dense:
    """A gated feed-forward network."""

    width: int
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    held: int  # by one rank
    active: int
    width: int
    shared_width: int = 0

    @property
    def most_routed(self) -> int:
        """How many of the held experts one token can go to."""
        return min(self.active, self.held)


@dataclass(frozen=True)
class Layer:
    mixer: Attention | RecurrentState
    feed_forward: Dense | Experts
    post_norms: bool = False
    float_weights: frozenset[str] = frozenset()  # those that a quantized checkpoint left in floats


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
    activation: str = "silu"
    stored: StoredFormats | None = None

    def __hash__(self) -> int:
        # The planner's caches hash a spec thousands of times, and all the layers would take too long.
        return hash((self.family, self.hidden_size, len(self.layers)))

    def dense_attention_layers(self) -> list[tuple[Attention, Dense]]:
        """The layers, for code that handles no other kinds."""
        pairs = []
        for layer in self.layers:
            if not (isinstance(layer.mixer, Attention) and isinstance(layer.feed_forward, Dense)):
                raise NotImplementedError(f"no ops exist for {layer}")
            pairs.append((layer.mixer, layer.feed_forward))
        return pairs

    @cached_property
    def fewest_heads(self) -> int:
        """The most ranks that can each have a head in every layer."""
        mixers = (layer.mixer for layer in self.layers)
        return min(
            mixer.query_heads if isinstance(mixer, Attention) else mixer.value_heads for mixer in mixers
        )

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct position encodings, in order of first use."""
        mixers = (layer.mixer for layer in self.layers)
        return list(dict.fromkeys(mixer.rope for mixer in mixers if isinstance(mixer, Attention)))
