"""The instructions that products and attention may be built with."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Variant:
    name: str
    lanes: int = 0  # of a sub-group. Without, a kernel is OpenCL C 1.2 and uses no extension
    has_dpas: bool = False
    is_emulated: bool = False


PLAIN = Variant("plain")
# By a GPU's smallest sub-group: 8 lanes up to Arrow Lake, and 16 from Xe2 on.
DP4A = {lanes: Variant(f"dp4a_{lanes}", lanes) for lanes in (8, 16)}
DPAS = {lanes: Variant(f"dpas_{lanes}", lanes, has_dpas=True) for lanes in (8, 16)}


def emulated(variant: Variant) -> Variant:
    """With ordinary arithmetic in place of its one instruction."""
    return replace(variant, name=f"emulated_{variant.name}", is_emulated=True)
