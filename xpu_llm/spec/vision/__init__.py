"""A vision tower's shape, whichever family it comes from."""

from dataclasses import dataclass
from typing import Literal

from xpu_llm.layers.attention import Attention
from xpu_llm.layers.kind import Activation
from xpu_llm.layers.rope import NO_ROPE, Rope

CHANNELS = 3


@dataclass(frozen=True)
class MRope:
    """How the decoder's rotary pairs are shared among an image token's time, row and column."""

    sections: tuple[int, ...]
    is_interleaved: bool


@dataclass(frozen=True)
class AxialRope:
    """Half of a head's pairs turn with a patch's row, and the other half with its column."""

    theta: float
    columns_first: bool = False
    alternates: bool = False  # the two take turns on one series of frequencies, instead of each having all


@dataclass(frozen=True)
class Projector:
    """From the patches of a token to its row. The fields are in the order of its steps."""

    norms_patches: bool = True
    pools: bool = False  # takes the patches' mean, instead of laying them side by side
    standardizes: bool = False
    token_norm: Literal["layer", "rms", "plain"] | None = None  # a plain one is RMS without weights
    narrows: bool = False  # to the width of one patch
    inner_width: int = 0  # of a hidden layer
    activation: Activation = "gelu"
    has_bias: bool = False
    epsilon: float = 1e-6


@dataclass(frozen=True)
class VisionSpec:
    family: str
    patch_size: int
    merge: int  # patches along each side of one token
    depth: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: Activation
    epsilon: float
    projector: Projector
    output_width: int  # the decoder's hidden size
    # Of each channel, for pixels from 0 to 1.
    mean: tuple[float, ...] = (0.5,) * CHANNELS
    std: tuple[float, ...] = (0.5,) * CHANNELS

    frames: int = 1  # of a video in one patch. An image is each of them
    has_patch_bias: bool = False
    # A learned table: a square that is stretched over the image, or a row for each column and each row.
    positions: Literal["square", "axes"] | None = None
    position_side: int = 0
    rope: AxialRope | None = None
    norms_input: bool = False

    has_layer_norms: bool = False  # else RMS norms
    has_bias: bool = False
    is_gated: bool = False
    has_post_norms: bool = False
    norms_heads: bool = False  # queries, keys and values. Then scores are not scaled
    is_clipped: bool = False  # each matrix of a block has bounds for its input and its output
    window: int | None = None  # tokens along each side of the squares within which patches attend
    whole_blocks: tuple[int, ...] = ()  # those that see the whole image nevertheless
    deepstack_blocks: tuple[int, ...] = ()  # after each, a projector of its own gives one more output
    outgrows_float16: bool = False

    # What the decoder does with the image's tokens.
    image_token: int | None = None  # None: a GGUF file does not say
    # They see each other in all layers, or only in those with a window. Never beyond a window's start.
    spans: Literal["whole", "in window"] | None = None
    mrope: MRope | None = None

    @property
    def deepstack(self) -> int:
        """How many outputs follow the first. They are added after the decoder's first layers."""
        return len(self.deepstack_blocks)

    @property
    def deepstack_projector(self) -> Projector:
        width = self.projector.inner_width
        return Projector(False, token_norm="layer", inner_width=width, has_bias=True, epsilon=self.epsilon)

    @property
    def token_patches(self) -> int:
        return self.merge**2

    @property
    def patch_columns(self) -> int:
        return CHANNELS * self.patch_size**2

    def merged_width(self, projector: Projector) -> int:
        return self.width if projector.pools else self.width * self.token_patches

    def attention(self, is_windowed: bool = False) -> Attention:
        """A patch sees its span: the image, or its own window."""
        return Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            Rope(self.head_dim, self.rope.theta) if self.rope else NO_ROPE,
            window=1 if is_windowed else None,
            scale_dim=1 if self.norms_heads else None,
            has_spans=True,
        )
