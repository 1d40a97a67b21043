"""A model's shape, layer by layer, whichever family it comes from."""

from dataclasses import dataclass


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


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling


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

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.kv_width


@dataclass(frozen=True)
class RecurrentState:
    """A mixer that keeps a state of fixed size per request instead of keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int


@dataclass(frozen=True)
class Dense:
    """A SiLU-gated feed-forward network."""

    width: int
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    width: int
    shared_width: int = 0


@dataclass(frozen=True)
class Layer:
    mixer: Attention | RecurrentState
    feed_forward: Dense | Experts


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

    def dense_attention_layers(self) -> list[tuple[Attention, Dense]]:
        """The layers, for code that handles no other kinds."""
        pairs = []
        for layer in self.layers:
            if not (isinstance(layer.mixer, Attention) and isinstance(layer.feed_forward, Dense)):
                raise NotImplementedError(f"no ops exist for {layer}")
            pairs.append((layer.mixer, layer.feed_forward))
        return pairs

    @property
    def ropes(self) -> list[Rope]:
        """The distinct position encodings, in order of first use."""
        mixers = (layer.mixer for layer in self.layers)
        return list(dict.fromkeys(mixer.rope for mixer in mixers if isinstance(mixer, Attention)))
