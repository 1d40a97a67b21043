"""The formats with super-blocks: GGUF's K and IQ types, and NVFP4. The levels are the gguf package's."""

from xpu_llm.quant import levels
from xpu_llm.quant.formats import FORMATS, SCALE_BYTES, SYM_INT8, SuperBlock, WeightFormat

_SUPER_BLOCK_COLUMNS = 256
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed(*sizes: int) -> tuple[int, ...]:
    """A code's fourth bit is its sign."""
    padded = (*sizes, *sizes[-1:] * (8 - len(sizes)))
    return (*padded, *(-size for size in padded))


_IQ1 = (-7, 1, *[9] * 6, -9, -1, *[7] * 6)  # eight times -1, 0 or 1, with a delta of either sign
_IQ2 = _signed(8, 25, 43)


def _format(
    name: str,
    bits: int,
    size: int,
    block: SuperBlock,
    levels: tuple[int, ...] = (),
    has_minimum: bool = False,
) -> WeightFormat:
    header = size - _SUPER_BLOCK_COLUMNS * bits // 8
    return WeightFormat(name, bits, _SUPER_BLOCK_COLUMNS, header, has_minimum, levels, super_block=block)


SUPER_BLOCK_FORMATS = {
    format.name: format
    for format in (
        _format("Q2_K", 2, 84, SuperBlock(4, parts=2), has_minimum=True),
        _format("Q3_K", 3, 110, SuperBlock(6, "signed", 2)),
        _format("Q4_K", 4, 144, SuperBlock(6), has_minimum=True),
        _format("Q5_K", 5, 176, SuperBlock(6), has_minimum=True),
        _format("Q6_K", 6, 210, SuperBlock(8, "signed", 2)),
        _format("IQ1_S", 1, 50, SuperBlock(3, "odd", 1, 8, grid_columns=8, index_bits=11, deltas=1), _IQ1),
        _format("IQ1_M", 1, 56, SuperBlock(3, "odd", 2, 8, grid_columns=8, index_bits=11, deltas=4), _IQ1),
        _format("IQ2_XXS", 2, 66, SuperBlock(4, "odd", 1, 8, grid_columns=8, has_parity=True), _IQ2),
        _format(
            "IQ2_XS", 2, 74, SuperBlock(4, "odd", 2, 8, grid_columns=8, index_bits=9, has_parity=True), _IQ2
        ),
        _format("IQ2_S", 2, 82, SuperBlock(4, "odd", 2, 8, grid_columns=8, index_bits=10), _IQ2),
        _format(
            "IQ3_XXS",
            3,
            98,
            SuperBlock(4, "odd", 1, 4, grid_columns=4, has_parity=True),
            _signed(4, 12, 20, 28, 36, 44, 52, 62),
        ),
        _format(
            "IQ3_S", 3, 110, SuperBlock(4, "odd", grid_columns=4, index_bits=9), _signed(*range(1, 16, 2))
        ),
        _format("IQ4_XS", 4, 136, SuperBlock(6, "signed"), _IQ4),
        WeightFormat("IQ4_NL", 4, 32, levels=_IQ4, super_block=SuperBlock(0, "odd")),
    )
}

# A matrix's own scale is repeated in each group, times this, which brings it well within float16's range.
NVFP4_STEP_FACTOR = 1 << 11
NVFP4_GROUP_SIZES = (256, 128, 64, 32)


def nvfp4(group_size: int = NVFP4_GROUP_SIZES[0]) -> WeightFormat:
    # Its levels are doubled, and its scales count the smallest E4M3 number, 2**-9.
    block = SuperBlock(8, "e4m3", parts=2, divisor=NVFP4_STEP_FACTOR << 10)
    doubled = tuple(round(2 * level) for level in levels.E2M1)
    return WeightFormat(
        "nvfp4", 4, group_size, SCALE_BYTES + group_size // 16, levels=doubled, super_block=block
    )


def in_small_groups(format: WeightFormat) -> WeightFormat:
    """The nearest format with a scale for every 32 columns. Two types keep their codes in it."""
    if format.super_block is None:
        return format
    return FORMATS[f"asym_int{format.bits}"] if format.has_minimum and format.bits >= 4 else SYM_INT8
