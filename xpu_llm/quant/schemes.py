"""How another tool stored a matrix, and which of our formats holds it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from xpu_llm.quant.formats import BLOCK_COLUMNS, FORMATS, GROUP_SIZES, MXFP4, SYM_INT8, WeightFormat
from xpu_llm.quant.stored_formats import NVFP4_GROUP_SIZES, in_small_groups, nvfp4

WHOLE_ROW = -1  # as a group size

# "packed" is compressed-tensors' integers in words; "scaled" is a byte per weight beside its scales.
Layout = Literal["gptq", "awq", "packed", "scaled", "bitsandbytes", "blocks", "nvfp4", "mxfp4"]


@dataclass(frozen=True)
class Scheme:
    name: str  # for messages
    format: WeightFormat
    is_converted: bool = False  # no kernel takes its values, so `format` is a wider one
    is_permuted: bool = False  # a group's columns do not lie together
    layout: Layout = "blocks"
    bits: int = 0
    group_size: int = WHOLE_ROW
    block_rows: int = 1  # that share a scale
    is_symmetric: bool = True
    zeros_less_one: bool = False  # as GPTQ's first format stores them

    def conversion(self) -> str:
        return f"{self.name} as {self.format.name}"

    def widened(self) -> "Scheme":
        """In 8 bits, which round far finer than 6 or fewer did; or else in floats."""
        wider = SYM_INT8 if 0 < (self.bits or self.format.bits) < 8 else FORMATS["float16"]
        return replace(self, format=wider, is_converted=True, is_permuted=False)

    def at_width(self, columns: int) -> "Scheme":
        """A scale may be repeated, so any group that lies within the stored ones will do."""
        if self.format.is_rotated:
            return replace(self, format=self.format.at_width(columns))
        if self.layout in ("blocks", "mxfp4") or self.is_converted:
            return self
        if self.layout == "nvfp4":
            return replace(
                self, format=min(map(nvfp4, NVFP4_GROUP_SIZES), key=lambda f: f.row_bytes(columns))
            )
        is_whole = self.group_size == WHOLE_ROW or (self.group_size >= columns and not self._runs_across_rows)
        sizes = [size for size in GROUP_SIZES if is_whole or self.group_size % size == 0]
        unpadded = [size for size in sizes if columns % size == 0]
        if not (usable := unpadded if self._runs_across_rows else unpadded or sizes[:1]):
            return replace(self, name=f"{self.name} in groups of {self.group_size}").widened()
        return replace(
            self, format=self.format.in_groups_of(usable[-1]), is_permuted=self.is_permuted and not is_whole
        )

    def cut_at(self, column: int, end: int) -> "Scheme":
        """For a rank whose columns start there, and stop at `end` unless that is 0. It follows `at_width`."""
        if (size := self.format.group_size) is None:
            return self
        if self.format.is_rotated:  # each of a group's codes belongs to all its columns
            is_cut = column % size or end % size
            return replace(self, name=f"{self.name} cut within a group").widened() if is_cut else self
        if self.is_permuted:
            return replace(self, name=f"{self.name} in activation order").widened()
        if self.format.super_block:
            return self._with_super_blocks_cut_at(column, size)
        if sizes := [smaller for smaller in GROUP_SIZES if smaller <= size and column % smaller == 0]:
            return replace(self, format=self.format.in_groups_of(sizes[-1]))
        return replace(self, name=f"{self.name} cut within a group").widened()

    def _with_super_blocks_cut_at(self, column: int, size: int) -> "Scheme":
        if column % size == 0:
            return self
        cut = replace(self, name=f"{self.name} cut within a group")
        if column % BLOCK_COLUMNS:
            return cut.widened()
        if self.layout == "nvfp4":
            return replace(self, format=nvfp4(math.gcd(size, column)))
        return replace(cut, format=in_small_groups(self.format), is_converted=True)

    @property
    def _runs_across_rows(self) -> bool:
        return self.layout == "bitsandbytes" and self.bits == 4


def integers(name: str, layout: Layout, bits: int, group_size: int, is_symmetric: bool) -> Scheme:
    """Codes of fewer bits are held in the next format that has enough."""
    scheme = Scheme(
        name, SYM_INT8, layout=layout, bits=bits, group_size=group_size, is_symmetric=is_symmetric
    )
    if bits <= 5:
        return replace(scheme, format=FORMATS[f"{'sym' if is_symmetric else 'asym'}_int{max(bits, 4)}"])
    # With a zero point, 8-bit codes span more than a signed byte does.
    return scheme if is_symmetric or bits < 8 else replace(scheme, name=f"asymmetric {name}").widened()


NVFP4_SCHEME = Scheme("nvfp4", nvfp4(), layout="nvfp4", bits=4, group_size=16)
MXFP4_SCHEME = Scheme("mxfp4", MXFP4, layout="mxfp4", bits=4, group_size=32)


def eight_bit_floats(kind: str, block_rows: int, block_columns: int) -> Scheme:
    format = FORMATS[f"fp8_{kind}"]
    return Scheme("fp8", format, layout="scaled", bits=8, group_size=block_columns, block_rows=block_rows)
