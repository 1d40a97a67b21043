"""A weight format as the definitions that kernels/weights.h takes."""

from functools import cache

import numpy as np

from xpu_llm.backends.opencl.lowering.launch import Defines
from xpu_llm.backends.opencl.traits import multiplies_bytes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import BLOCK_COLUMNS, SuperBlock, WeightFormat
from xpu_llm.quant.super_blocks import grid_codes


@cache
def format_defines(format: WeightFormat) -> Defines:
    is_float8 = format.bits == 8 and not format.is_integer
    defines: dict[str, object] = {
        "BITS": format.bits,
        "GROUP": format.group_size or BLOCK_COLUMNS,
        "FLOATS": format.group_size is None,
        "INTEGERS": multiplies_bytes(format),
        "ROTATED": format.is_rotated,
        "MXFP4": format.has_byte_scales,
        "SUPER_BLOCK": format.super_block is not None,
        "MINIMUMS": format.has_minimum,
        "E4M3": is_float8 and format.exponent_bits == 4,
        "E5M2": is_float8 and format.exponent_bits == 5,
    }
    if format.group_size is None:
        defines["STORED"] = f"t_{format.name}"
    elif not (multiplies_bytes(format) or is_float8):
        defines["LEVELS"] = ",".join(f"{level.hex()}f" for level in grouped_codec(format).levels.tolist())
    elif format.levels and not (format.grid_columns or format.is_rotated):
        levels = [round(level * (1 + format.has_byte_scales)) & 0xFF for level in format.levels]
        defines["PAIRS"] = ",".join(str(low | high << 16) for high in levels for low in levels)
    return defines | (_super_block(format, format.super_block) if format.super_block else {})


def _super_block(format: WeightFormat, block: SuperBlock) -> dict[str, object]:
    names = "scale_bits", "parts", "divisor", "grid_columns", "index_bits", "deltas"
    defines: dict[str, object] = {name.upper(): getattr(block, name) for name in names}
    defines |= {f"SCALES_{kind.upper()}": block.scales == kind for kind in ("signed", "odd", "e4m3")}
    if block.grid_columns:
        levels = np.array(format.levels)[grid_codes(format)] + (128 if block.deltas else 0)
        defines["GRID"] = ",".join(f"{word}u" for word in levels.astype(np.uint8).view("<u4").flat)
    return defines | {"FIELD_BITS": format.field_bits, "PARITY": block.has_parity}
