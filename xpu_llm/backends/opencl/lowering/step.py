"""What a lowering must know beside the call."""

from dataclasses import dataclass

from xpu_llm.backends.opencl.variants import Variant
from xpu_llm.backends.selfcheck.trials import Size


@dataclass(frozen=True)
class Step:
    variant: Variant
    size: Size  # which decides the tiles
    most_rows: int  # which decides the scratch
