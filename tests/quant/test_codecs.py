import gguf
import numpy as np
import pytest
import torch

from xpu_llm.quant.codecs import codec
from xpu_llm.spec.formats import FORMATS, SYM_INT4, SYM_INT8


@pytest.mark.parametrize(("format", "theirs"), [(SYM_INT4, "Q4_0"), (SYM_INT8, "Q8_0")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_bytes_and_values_equal_gguf(format, theirs, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(512, 256) * torch.logspace(-6, 2, 512)[:, None]).to(dtype)
    weight[0] = 0
    weight[1, :4] = torch.tensor([3, -3, 3, -3])  # of two largest, the first gives the sign
    weight[2, :4] = torch.tensor([-3, 3, -3, 3])
    weight[3, :6] = torch.tensor([127, 0.5, -0.5, 2.5, 0.5 - 2**-25, -1.5])
    kind = gguf.GGMLQuantizationType[theirs]
    expected = gguf.quantize(weight.float().numpy(), kind)
    encoded = codec(format).quantize(weight)
    np.testing.assert_array_equal(encoded.numpy(), expected)
    np.testing.assert_array_equal(
        codec(format).dequantize(encoded, 256).numpy(), gguf.dequantize(expected, kind)
    )


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_width_round_trips_at_the_planned_size(format):
    torch.manual_seed(0)
    weight = torch.randn(3, 45)
    original = weight.clone()
    encoded = codec(format).quantize(weight)
    assert encoded.shape == (3, format.row_bytes(45))
    assert (codec(format).dequantize(encoded, 45) - original).abs().max() <= original.abs().max() / 8
    assert torch.equal(weight, original)
