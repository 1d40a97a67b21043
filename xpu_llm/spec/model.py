"""A model's shape, layer by layer, whichever family it comes from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from xpu_llm.base.run import Limits
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.caches import Cache
from xpu_llm.layers.kind import Activation, LayerKind
from xpu_llm.layers.layer import Layer
from xpu_llm.layers.per_layer_input import PerLayerInput
from xpu_llm.layers.rope import LongScaling, Rope
from xpu_llm.quant.formats import StoredFormats
from xpu_llm.spec.adapters import AdapterSpec, highest_ranks
from xpu_llm.spec.vision import VisionSpec


class EncoderInputs(NamedTuple):
    """The tables that an encoder adds to its tokens' embeddings."""

    positions: int
    first_position: int
    token_types: int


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
    logit_scale: float = 1  # the loader puts it into the final norm
    norms_embedding: bool = False
    post_norm_epsilon: float | None = None  # if it is not `norm_epsilon`
    logit_cap: float | None = None
    head_may_be_embedding: bool = False  # if the checkpoint has no other
    unsupported: tuple[str, ...] = ()  # settings that can be planned but not computed
    named_mtp: tuple[Layer, ...] = ()  # the MTP head that its config names, whether or not its files hold it
    mtp_layers: tuple[Layer, ...] = ()  # the one that a run holds. Their indices follow the model's own
    pools: bool = False  # it has no head, and gives averages of its final hidden states
    encoder: EncoderInputs | None = None
    vision: VisionSpec | None = None  # the tower that a run holds
    adapters: tuple[AdapterSpec, ...] = ()

    def __hash__(self) -> int:
        # The planner's caches hash a spec thousands of times, and all the layers would take too long.
        return hash((self.family, self.hidden_size, len(self.layers)))

    @cached_property
    def all_layers(self) -> tuple[Layer, ...]:
        """As a run has them, with its adapters and its images."""
        ranks, layers = highest_ranks(self.adapters), list(self.layers)
        for index, layer in enumerate(layers):
            if index in ranks:
                layers[index] = layer = replace(layer, low_ranks=ranks[index])
            if self._sees_whole_images(mixer := layer.mixer) and isinstance(mixer, Attention):
                layers[index] = replace(layer, mixer=replace(mixer, has_spans=True))
        return (*layers, *self.mtp_layers)

    def _sees_whole_images(self, mixer: LayerKind) -> bool:
        spans = self.vision and self.vision.spans
        return spans == "whole" or (spans is not None and isinstance(mixer, Attention) and bool(mixer.window))

    @property
    def bare(self) -> "ModelSpec":
        """Without what a run adds."""
        return replace(self, mtp_layers=(), vision=None, adapters=())

    @property
    def has_spans(self) -> bool:
        return bool(self.encoder or (self.vision and self.vision.spans))

    @property
    def without_mtp(self) -> "ModelSpec":
        return replace(self, mtp_layers=()) if self.mtp_layers else self

    @property
    def mtp_lags(self) -> bool:
        """Then the head has no keys of its own, and drafts every token from one position."""
        return any(layer.mixer.cache_layer is not None for layer in self.mtp_layers)

    @property
    def passes_only_hidden(self) -> bool:
        """Whether a layer takes nothing from the earlier ones but the hidden states."""
        return not (self.per_layer_input or self.encoder) and self.first_shared_cache is None

    @cached_property
    def fewest_heads(self) -> int:
        """The most ranks that can each have a head in every layer."""
        return min(mixer.most_ranks for mixer in self.mixers)

    @cached_property
    def experts(self) -> list[int]:
        """How many each layer has."""
        return [len(layer.feed_forward.held_range) for layer in self.layers]

    @property
    def per_layer_input(self) -> PerLayerInput | None:
        return self.layers[0].per_layer_input

    @cached_property
    def shared_caches(self) -> set[int]:
        """The layers whose cache a later one reads."""
        return {mixer.cache_layer for mixer in self.mixers if mixer.cache_layer is not None}

    @property
    def first_shared_cache(self) -> int | None:
        """That layer and all after it must be on one device."""
        return min(self.shared_caches, default=None)

    @property
    def takes_low_bit(self) -> bool:
        """Whether --load-in-low-bit chooses a format for it."""
        return self.stored is None or self.stored.is_only_experts

    @cached_property
    def ropes(self) -> list[Rope]:
        """The distinct position encodings, in order of first use."""
        return list(dict.fromkeys(rope for mixer in self.mixers for rope in mixer.ropes))

    @cached_property
    def short_context(self) -> int | None:
        """With longrope, the most tokens that a request has under the short factors."""
        scalings = (rope.scaling for rope in self.ropes)
        return next((s.original_context for s in scalings if isinstance(s, LongScaling)), None)

    @cached_property
    def mixers(self) -> list[LayerKind]:
        """The distinct ones, in order of first use."""
        return list(dict.fromkeys(layer.mixer for layer in self.all_layers))

    def caches(self, limits: Limits) -> list[Cache]:
        """Layers that keep the same part of a request's past share one, and its tables."""
        return list(dict.fromkeys(filter(None, (mixer.cache(limits) for mixer in self.mixers))))

    def short_context_within(self, limits: Limits) -> int | None:
        """The length beyond which a request has other keys, if it can get that long."""
        return length if (length := self.short_context) and length < limits.max_model_len else None
