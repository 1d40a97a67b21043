"""For tests of the Python API."""

import torch

from xpu_llm.lowbit.layers import LowBitLayer
from xpu_llm.quant.codecs import codec

IDS = torch.randint(1, 300, (2, 40), generator=torch.Generator().manual_seed(0))


def formats(model):
    return {name: m.packed.format.name for name, m in model.named_modules() if isinstance(m, LowBitLayer)}


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(ids).logits


@torch.no_grad()
def relative_error(observed, expected):
    return float((observed.float() - expected).norm() / expected.norm())


def round_like(floats, low_bit):
    """Gives a float model the values that the low-bit one should hold."""
    for name, layer in low_bit.named_modules():
        if isinstance(layer, LowBitLayer):
            module, rounding = floats.get_submodule(name), codec(layer.packed.format)
            rows = module.weight.data.T if layer.transposed else module.weight.data
            if layer.packed.format.is_rotated:  # its codes depend on the inputs
                held = layer.packed.dequantize().float()
                assert relative_error(held, rows) < 2.5 * 2**-layer.packed.format.bits
                rows = held
            else:
                rows = rounding.dequantize(rounding.quantize(rows), rows.shape[1])
            module.weight = torch.nn.Parameter(rows.T if layer.transposed else rows)
    return floats
