"""How a family differs from Llama: in its layers by their config keys, and in its weights' names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xpu_llm.base.config_file import Fields
from xpu_llm.layers.attention import Attention
from xpu_llm.layers.layer import Layer
from xpu_llm.spec.model import ModelSpec


class MtpNames(NamedTuple):
    """Where a checkpoint has an MTP head: `index` goes on from the model's layers, and `own` starts at 0."""

    layer: str = "{body}layers.{index}."
    ends: str = layer  # what it has before and after its layers


@dataclass(frozen=True)
class Family:
    architecture: str
    layer: Callable[[Fields, int, Attention], Layer]
    # transformers' own, for keys that published configs leave out.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The modules that differ from those in modules.py. Parts in one module are fused there.
    modules: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # what transformers calls some of those in memory
    norms_from_zero: bool = False  # a norm's factor is stored less 1
    plain_norms: tuple[str, ...] = ("state_norm",)  # but for these
    turns_experts: bool = False  # all in one tensor, they are stored as [expert, column, row]
    alternates_experts: bool = False  # in that tensor, the rows of gate and up take turns
    scales_embedding: bool = False  # by the root of its width
    overflows_float16: bool = False  # in its hidden states
    # Gives the usual keys their values, where the family has others for them.
    translate: Callable[[Fields], dict[str, Any]] = lambda config: {}
    # Keys that would change the arithmetic, each with the values that are implemented.
    implemented: Mapping[str, Sequence[object]] = field(default_factory=dict)
    amend: Callable[[Fields, ModelSpec], ModelSpec] = lambda config, model: model
    layers_home: str = "layers"
    generates: bool = True
    may_pool: bool = False  # it is also published without a head, for embeddings and scores
    mtp: MtpNames | None = None
    # With these keys, layer 0 is of the head's kind. None: the head is a checkpoint of its own.
    mtp_keys: Mapping[str, Any] | None = None


def networks(names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"), **homes: str) -> dict[str, str]:
    """The modules of the `dense`, `shared` and `expert` networks, each kind within its home."""
    return {
        ("" if kind == "dense" else f"{kind}_") + part: f"{home}.{name}"
        for kind, home in homes.items()
        for part, name in zip(("gate", "up", "down"), names, strict=True)
    }
