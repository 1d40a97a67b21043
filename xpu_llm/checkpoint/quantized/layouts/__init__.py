"""The tensors in which each tool keeps a quantized module."""

from collections.abc import Callable

from xpu_llm.checkpoint.quantized.layouts.bitsandbytes import BitsAndBytes4, BitsAndBytes8
from xpu_llm.checkpoint.quantized.layouts.compressed import Packed, Scaled
from xpu_llm.checkpoint.quantized.layouts.gptq import Awq, Gptq
from xpu_llm.checkpoint.quantized.layouts.module import Layout, Module


def layout_of(module: Module) -> Layout:
    scheme = module.scheme
    kinds: dict[str, Callable[[Module], Layout]] = {
        "gptq": Gptq,
        "awq": Awq,
        "packed": Packed,
        "scaled": Scaled,
    }
    kinds["bitsandbytes"] = BitsAndBytes8 if scheme.bits == 8 else BitsAndBytes4
    return kinds[scheme.layout](module)
