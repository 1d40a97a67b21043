"""Where in a checkpoint's tensors the rows of each part of a weight lie."""

from collections.abc import Iterator
from dataclasses import dataclass

from xpu_llm.layers.weight import Weight, rows_before
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.modules import BESIDE_LAYERS, HEAD, IN_LAYERS, Prefix, modules_of

_BARE_PARAMETERS = ("log_rate", "step_offset")
# Their parts alternate, head by head. In other fused modules one part follows the other.
_FUSED_BY_HEAD = ("self_attn.q_proj", "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")
_ALL_EXPERTS = {"experts_gate_up": "mlp.experts.gate_up_proj", "experts_down": "mlp.experts.down_proj"}


@dataclass(frozen=True, slots=True)
class Source:
    """A part's rows in a stored tensor: `runs` of equal length, the first at `first` and `stride` apart."""

    name: str
    shape: tuple[int, ...]
    first: int = 0
    runs: int = 1
    stride: int = 0


def sources(model: ModelSpec, weight: Weight, part: str, expert: int, prefix: Prefix) -> Iterator[Source]:
    """Where a part may be stored, the usual place first."""
    columns = () if weight.format is None else (weight.columns,)
    if weight.layer is None:
        for stored in _stand_ins(model, part):
            module = prefix.head + HEAD if stored == "head" else prefix.body + BESIDE_LAYERS[stored]
            yield Source(f"{module}.weight", (weight.rows, *columns))
        return
    layer, modules = f"{prefix.body}layers.{weight.layer}.", modules_of(model.family)
    module = modules[part.removesuffix("_bias")]
    fused = {p: rows for p, rows in weight.stack.parts.items() if modules[p.removesuffix("_bias")] == module}
    total, heads = sum(fused.values()), 1
    if module in _FUSED_BY_HEAD and len(fused) > 1:
        heads = model.layers[weight.layer].mixer.fused_heads
    suffix = "" if part in _BARE_PARAMETERS else ".bias" if part.endswith("_bias") else ".weight"
    shape = (total, 1, *columns) if part == "convolution" else (total, *columns)
    first = rows_before(fused, part) // heads
    yield Source(layer + module.format(expert) + suffix, shape, first, heads, total // heads)
    # As transformers holds a model in memory, which newer checkpoints follow.
    if part == "router" and module != IN_LAYERS[part]:
        yield Source(f"{layer}{IN_LAYERS[part]}.weight", shape)
    if weight.experts:
        first = expert * weight.rows + rows_before(weight.parts, part)
        yield Source(layer + _ALL_EXPERTS[weight.name], (weight.experts, weight.rows, *columns), first)


def _stand_ins(model: ModelSpec, part: str) -> tuple[str, ...]:
    if part == "embedding" and model.tied_head:  # of two tied tensors a writer may keep either
        return part, "head"
    return (part, "embedding") if part == "head" and model.head_may_be_embedding else (part,)
