import gguf
import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb

from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
GGUF = {"sym_int4": "Q4_0", "asym_int4": "Q4_1", "sym_int5": "Q5_0", "asym_int5": "Q5_1", "sym_int8": "Q8_0"}
GROUPED = [name for name, format in FORMATS.items() if format.group_size]


def rounded(format, weight):
    return codec(format).dequantize(codec(format).quantize(weight), weight.shape[1])


@pytest.mark.parametrize("name", GGUF)
@every_dtype
def test_integers_equal_gguf(name, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(512, 256) * torch.logspace(-6, 2, 512)[:, None]).to(dtype)
    weight[0] = 0
    weight[1, :4] = torch.tensor([3, -3, 3, -3])  # of two largest, the first gives the sign
    weight[2, :4] = torch.tensor([-3, 3, -3, 3])
    weight[3, :6] = torch.tensor([127, 0.5, -0.5, 2.5, 0.5 - 2**-25, -1.5])
    kind, format = gguf.GGMLQuantizationType[GGUF[name]], FORMATS[name]
    expected = gguf.quantize(weight.float().numpy(), kind)
    np.testing.assert_array_equal(rounded(format, weight).numpy(), gguf.dequantize(expected, kind))
    if format.bits != 5:  # the fifth bits are in another order
        np.testing.assert_array_equal(codec(format).quantize(weight).numpy(), expected)


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("size", GROUP_SIZES)
@every_dtype
def test_tables_equal_bitsandbytes(name, size, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(256, 256) * torch.logspace(-3, 2, 256)[:, None]).to(dtype).float()
    weight[0] = 0
    theirs = bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=size, quant_type=name))
    # Our scales are float16, which holds the largest of 16-bit weights exactly.
    tolerance = 2**-11 if dtype == torch.float32 else 2e-7
    ours = rounded(FORMATS[name].in_groups_of(size), weight)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)


@pytest.mark.parametrize("name", ["nf3", "nf4", "fp4", "fp6", "fp8_e4m3", "fp8_e5m2"])
def test_each_weight_takes_the_nearest_level(name):
    torch.manual_seed(0)
    weight, rounding = torch.randn(40, 64) ** 3, codec(FORMATS[name])
    scales = rounding.split(rounding.quantize(weight))[0].float()
    choices = scales * rounding.levels[rounding.levels.isfinite()]
    best = (weight[..., None] - choices).abs().amin(-1)
    error = (rounded(FORMATS[name], weight) - weight).abs()
    assert (error <= best + (2**-10 if FORMATS[name].levels else 1e-6) * scales[:, 0]).all()


def test_fp6_is_e2m3():
    sizes = [m / 8 if e == 0 else 2 ** (e - 1) * (1 + m / 8) for e in range(4) for m in range(8)]
    assert (4 * codec(FORMATS["fp6"]).levels).tolist() == sizes + [-size for size in sizes]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", GROUP_SIZES)
def test_any_width_round_trips_at_the_planned_size(name, size):
    torch.manual_seed(0)
    format, weight = FORMATS[name].in_groups_of(size), torch.randn(145, 3).T
    original = weight.clone()
    assert codec(format).quantize(weight).shape == (3, format.row_bytes(145))
    assert (rounded(format, weight) - original).abs().max() <= original.abs().max() / 4
    assert torch.equal(weight, original)


@pytest.mark.parametrize("name", GROUPED)
def test_zeros_and_tiny_weights_stay_finite(name):
    weight = torch.tensor([[0.0], [1e-42], [1e-38], [1e-9]]) * torch.linspace(-1, 1, 64)
    assert rounded(FORMATS[name], weight).abs().max() < 1e-7
