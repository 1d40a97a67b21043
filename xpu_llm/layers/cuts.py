"""A rank's share under tensor parallelism.

A projection out of the hidden states is cut by rows, and the one back into them by columns. So each rank
gets a partial sum of the block's result.
"""

from xpu_llm.base.sizes import ceil_div
from xpu_llm.quant.formats import WeightFormat

# What a rank has of each part of a weight. One that is in neither is whole, and a bias follows the rows.
RowCuts = dict[str, tuple[range, ...]]
ColumnCuts = dict[str, range]


def share(total: int, parts: int, index: int) -> range:
    """As even as can be; the first parts take what is over."""
    start = index * (total // parts) + min(index, total % parts)
    return range(start, start + total // parts + (index < total % parts))


def scaled(units: range, size: int, offset: int = 0) -> range:
    return range(offset + units.start * size, offset + units.stop * size)


def share_heads(groups: int, per_group: int, ranks: int, place: int) -> tuple[range, range]:
    """A rank's shared heads (KV or key) and their dependants. With too few groups, each is repeated."""
    if groups >= ranks:
        held = share(groups, ranks, place)
        return held, scaled(held, per_group)
    group = place % groups
    within = share(per_group, len(share(ranks, groups, group)), place // groups)
    return range(group, group + 1), scaled(within, 1, group * per_group)


def share_width(width: int, ranks: int, place: int, format: WeightFormat) -> range:
    """Cut between quantization groups, so that no group's scale has to be shared. It may be empty."""
    unit = format.group_size or 1
    whole = scaled(share(ceil_div(width, unit), ranks, place), unit)
    return range(whole.start, min(width, whole.stop))
