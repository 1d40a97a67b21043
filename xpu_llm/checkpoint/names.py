"""Where in a checkpoint's tensors the rows of each part of a weight lie."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from xpu_llm.layers.latent_attention import LatentAttention
from xpu_llm.layers.weight import Weight, rows_before
from xpu_llm.spec.families import FAMILIES
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import HEAD, Prefix, home_of, modules_of

_BARE_PARAMETERS = (
    "log_rate",
    "step_offset",
    "skip",
    "sinks",
    "layer_scale",
    "router_offsets",
    "router_norm",
    "expert_scales",
)
# Their parts alternate, head by head. In other fused modules one part follows the other.
_FUSED_BY_HEAD = ("self_attn.q_proj", "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")


@dataclass(frozen=True, slots=True)
class Source:
    """A part's rows in a stored tensor: `runs` of equal length, the first at `first` and `stride` apart."""

    name: str
    shape: tuple[int, ...]
    first: int = 0
    runs: int = 1
    stride: int = 0
    is_turned: bool = False  # its last two axes have changed places
    parity: int | None = None  # then the others count only every other row


def sources(model: ModelSpec, weight: Weight, part: str, expert: int, prefix: Prefix) -> Iterator[Source]:
    """Where a part may be stored, the usual place first. In a weight by head, `expert` is the head."""
    columns = () if weight.format is None else (weight.columns,)
    modules = modules_of(model.family)
    if weight.layer is None:
        for stored in _stand_ins(model, part):
            module = (
                prefix.head + HEAD
                if stored == "head"
                else prefix.body + modules[stored.removesuffix("_bias")]
            )
            yield from (
                Source(module + suffix, (weight.rows, *columns)) for suffix in _suffixes(module, part)
            )
        return
    layer, module = home_of(model, weight.layer, part, prefix), modules[part.removesuffix("_bias")]
    if isinstance(mixer := model.all_layers[weight.layer].mixer, LatentAttention) and weight.heads:
        rows = mixer.key_dim + mixer.value_dim  # of each head: the keys', and then the values'
        first = expert * rows + (part == "value_up") * mixer.key_dim
        yield Source(f"{layer}{module}.weight", (mixer.heads * rows, mixer.latent_dim), first)
        return
    fused = {p: rows for p, rows in weight.stack.parts.items() if modules[p.removesuffix("_bias")] == module}
    total, heads = sum(fused.values()), 1
    if module in _FUSED_BY_HEAD and len(fused) > 1:
        heads = mixer.fused_heads
    shape = (total, 1, *columns) if part == "convolution" else (total, *columns)
    first = rows_before(fused, part) // heads
    for spelled, suffix in product(_spellings(model.family, module), _suffixes(module, part)):
        yield Source(layer + spelled.format(expert) + suffix, shape, first, heads, total // heads)
    if part == "mtp_vocabulary":  # it is tied to a table that nothing else reads
        yield Source(f"{Prefix().body}{modules['embedding']}.weight", shape)
    if weight.experts:
        yield from _among_all_experts(model.family, layer, weight, part, expert)


def _suffixes(module: str, part: str) -> tuple[str, ...]:
    usual, older = (".bias", ".beta") if part.endswith("_bias") else (".weight", ".gamma")
    return ("",) if part in _BARE_PARAMETERS else (usual, older) if module.endswith("LayerNorm") else (usual,)


def _spellings(family: str, module: str) -> list[str]:
    """As published, and as transformers holds it in memory, which newer checkpoints follow."""
    return [
        module,
        *(module.replace(*names) for names in FAMILIES[family].renamed.items() if names[0] in module),
    ]


def _among_all_experts(name: str, layer: str, weight: Weight, part: str, expert: int) -> Iterator[Source]:
    family, modules, bare = FAMILIES[name], modules_of(name), [p.removesuffix("_bias") for p in weight.parts]
    own = "_".join(p.removeprefix("expert_") for p in bare) + ("_proj" if weight.format else "_proj_bias")
    tensors = [f"{home}{own}" for home in _spellings(name, modules[bare[0]].partition("{}")[0])]
    shape = weight.experts, weight.rows, *([weight.columns] if weight.format else [])
    first, parity = expert * weight.rows + rows_before(weight.parts, part), None
    if family.alternates_experts and len(bare) == 2:
        first, parity = expert * weight.parts[part], list(weight.parts).index(part)
    for tensor in (*filter(None, [modules.get(weight.name)]), *tensors):
        yield Source(
            layer + tensor, shape, first, is_turned=family.turns_experts and len(shape) == 3, parity=parity
        )


def _stand_ins(model: ModelSpec, part: str) -> tuple[str, ...]:
    if part == "embedding" and model.tied_head:  # of two tied tensors a writer may keep either
        return part, "head"
    return (part, "embedding") if part == "head" and model.head_may_be_embedding else (part,)
