"""The summary of a matrix's inputs, and the native rounding that uses it."""

from ctypes import c_int64

import pytest
import torch

from xpu_llm.backends.cpu.backend import CpuBackend
from xpu_llm.backends.cpu.library import library_path, runnable_instruction_sets
from xpu_llm.backends.cpu.rotated_rounding import RotatedRounding
from xpu_llm.quant.bit_planes import unpack_codes
from xpu_llm.quant.codecs import grouped_codec
from xpu_llm.quant.formats import FORMATS, ROT4
from xpu_llm.quant.rotation import InputSummary, summarize
from xpu_llm.quantizer.error_feedback import in_rotated_groups

ROTATED = [format for format in FORMATS.values() if format.is_rotated]
# The least squared error of any table of so many levels on a standard Gaussian (Max, 1960).
LLOYD_MAX = {3: 0.03455, 4: 0.009497, 5: 0.002505, 6: 0.000644}


@pytest.fixture(params=runnable_instruction_sets())
def cpu(request):
    torch.manual_seed(0)
    return CpuBackend(3, c_int64(), library_path(request.param))


def rounded(cpu, format, weight, inputs):
    encoded = RotatedRounding(cpu, format, inputs).quantize(weight)
    return grouped_codec(format).dequantize(encoded, weight.shape[1]) * inputs.column_scales


def near_a_few_directions(tokens, columns):
    return torch.randn(2, tokens, 10) @ torch.randn(10, columns) + 0.5 * torch.randn(2, tokens, columns)


@pytest.mark.parametrize("format", ROTATED, ids=lambda format: format.name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_heavy_tailed_weights_lose_about_what_the_best_table_does_on_a_gaussian(cpu, format, dtype):
    weight = (torch.randn(70, 1024) * torch.randn(70, 1024).exp()).to(dtype)
    errors = rounded(cpu, format, weight, InputSummary.unknown(1024)) - weight.float()
    assert errors.square().sum() / weight.float().square().sum() < 1.1 * LLOYD_MAX[format.bits]


@pytest.mark.parametrize("columns", [200, 256])
def test_each_code_is_the_nearest_to_its_best_value_given_the_earlier_ones(cpu, columns):
    format, inputs = ROT4.at_width(columns), summarize(near_a_few_directions(300, columns)[0])
    weight, codec = torch.randn(19, columns), grouped_codec(format)
    scales, packed = codec.split(RotatedRounding(cpu, format, inputs).quantize(weight))
    codes = unpack_codes(packed, format.bits).flatten(1)
    scales = scales.float().repeat_interleave(format.group_size, 1)[..., 0]
    exact = in_rotated_groups(weight / inputs.column_scales, format).double()
    directions = in_rotated_groups(inputs.directions, format).double()
    costs = torch.eye(exact.shape[1]) + directions.T @ directions
    errors = codec.levels[codes.long()] * scales - exact
    moves = [
        -torch.linalg.solve(costs[at:, at:], costs[at:, :at] @ errors[:, :at].T)[0]
        for at in range(exact.shape[1])
    ]
    best = (exact + torch.stack(moves, 1)).float() / scales
    assert (codec.nearest(best) != codes).float().mean() < 0.002  # those on a boundary


def test_errors_cancel_on_inputs_that_it_has_not_seen(cpu):
    weight, (seen, unseen) = torch.randn(40, 512), near_a_few_directions(500, 512)
    known, unknown = (
        (unseen @ (rounded(cpu, ROT4, weight, inputs) - weight).T).square().sum()
        for inputs in (summarize(seen), InputSummary.unknown(512))
    )
    assert known < 0.2 * unknown


@pytest.mark.parametrize("silent", [slice(0, 100), slice(None)])
def test_columns_without_inputs_keep_their_weights_and_zeros_stay(cpu, silent):
    weight, inputs = torch.randn(20, 256), torch.randn(300, 256)
    inputs[:, silent], weight[3] = 0, 0
    values = rounded(cpu, ROT4, weight, summarize(inputs))
    assert (values - weight).norm() < 0.3 * weight.norm()
    assert not values[3].any()


def test_a_row_gets_the_same_bytes_beside_any_others(cpu):
    rounding = RotatedRounding(cpu, ROT4, summarize(near_a_few_directions(300, 256)[0]))
    whole = rounding.quantize(weight := torch.randn(50, 256))
    assert torch.equal(rounding.quantize(weight[21:24]), whole[21:24])
