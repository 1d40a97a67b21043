"""One rank's slice of a layer under tensor parallelism.

A projection out of the hidden states is cut by rows, and the one back into them by columns. So each rank
gets a partial sum of the block's result.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.spec.model import MLP, Attention, GatedDeltaNet, Layer, MoE

_Rows = dict[str, tuple[range, ...]]
_Columns = dict[str, range]


@dataclass(frozen=True)
class LayerCut:
    layer: Layer
    # What it has of each part of a weight. One that is in neither is whole, and a bias follows the rows.
    rows: _Rows
    columns: _Columns


def share(total: int, parts: int, index: int) -> range:
    """As even as can be; the first parts take what is over."""
    start = index * (total // parts) + min(index, total % parts)
    return range(start, start + total // parts + (index < total % parts))


@lru_cache(maxsize=4096)
def cut_layer(layer: Layer, ranks: int, place: int, format: WeightFormat) -> LayerCut:
    if ranks == 1:
        return LayerCut(layer, {}, {})
    mixer: Attention | GatedDeltaNet
    if isinstance(layer.mixer, Attention):
        mixer, rows, columns = _attention(layer.mixer, ranks, place)
    else:
        mixer, rows, columns = _state(layer.mixer, ranks, place)
    network: MLP | MoE
    if isinstance(whole := layer.feed_forward, MLP):
        prefix, width = "", _width(whole.width, ranks, place, format)
        network = replace(whole, width=len(width))
    else:
        prefix, width = "shared_", _width(whole.shared_width, ranks, place, format)
        held = share(whole.count, ranks, place)
        network = replace(whole, held=len(held), first_held=held.start, shared_width=len(width))
    rows |= {f"{prefix}gate": (width,), f"{prefix}up": (width,)}
    columns[f"{prefix}down"] = width
    schemes = layer.schemes and frozenset(
        (part, scheme.cut_at(columns[part].start) if part in columns else scheme)
        for part, scheme in layer.schemes
    )
    return LayerCut(replace(layer, mixer=mixer, feed_forward=network, schemes=schemes), rows, columns)


def _scaled(units: range, size: int, offset: int = 0) -> range:
    return range(offset + units.start * size, offset + units.stop * size)


def _heads(groups: int, per_group: int, ranks: int, place: int) -> tuple[range, range]:
    """A rank's shared heads (KV or key) and their dependants. With too few groups, each is repeated."""
    if groups >= ranks:
        held = share(groups, ranks, place)
        return held, _scaled(held, per_group)
    group = place % groups
    within = share(per_group, len(share(ranks, groups, group)), place // groups)
    return range(group, group + 1), _scaled(within, 1, group * per_group)


def _width(width: int, ranks: int, place: int, format: WeightFormat) -> range:
    """Cut between quantization groups, so that no group's scale has to be shared. It may be empty."""
    unit = format.group_size or 1
    whole = _scaled(share(ceil_div(width, unit), ranks, place), unit)
    return range(whole.start, min(width, whole.stop))


def _attention(spec: Attention, ranks: int, place: int) -> tuple[Attention, _Rows, _Columns]:
    kv_heads, query_heads = _heads(spec.kv_heads, spec.query_heads // spec.kv_heads, ranks, place)
    queries, keys = _scaled(query_heads, spec.head_dim), _scaled(kv_heads, spec.head_dim)
    rows: _Rows = {"query": (queries,), "output_gate": (queries,), "key": (keys,), "value": (keys,)}
    return replace(spec, query_heads=len(query_heads), kv_heads=len(kv_heads)), rows, {"output": queries}


def _state(spec: GatedDeltaNet, ranks: int, place: int) -> tuple[GatedDeltaNet, _Rows, _Columns]:
    key_heads, value_heads = _heads(spec.key_heads, spec.value_heads // spec.key_heads, ranks, place)
    keys, values = _scaled(key_heads, spec.key_dim), _scaled(value_heads, spec.value_dim)
    rows: _Rows = {
        **dict.fromkeys(("state_query", "state_key"), (keys,)),
        **dict.fromkeys(("state_value", "state_gate"), (values,)),
        **dict.fromkeys(("write", "decay", "log_rate", "step_offset"), (value_heads,)),
        "convolution": (keys, _scaled(keys, 1, spec.key_width), _scaled(values, 1, 2 * spec.key_width)),
    }
    return (
        replace(spec, key_heads=len(key_heads), value_heads=len(value_heads)),
        rows,
        {"state_output": values},
    )
