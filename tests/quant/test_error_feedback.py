import pytest
import torch

from xpu_llm.quant.codecs import codec
from xpu_llm.quant.formats import FORMATS, GROUP_SIZES, SYM_INT4
from xpu_llm.quantizer.error_feedback import ErrorFeedback, InputStatistics

GROUPED = [format for format in FORMATS.values() if format.group_size]
COLUMNS = 150  # the last group is short at every size


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(tokens):
    """Two samples of inputs that lie near a few directions, with equal energy in each column."""
    directions = torch.nn.functional.normalize(torch.randn(20, COLUMNS), dim=0)
    return torch.randn(2, tokens, 20) @ directions + 0.1 * torch.randn(2, tokens, COLUMNS)


def calibrated(format, weight, inputs):
    statistics = InputStatistics(weight.shape[1])
    for some in inputs.split(100):
        statistics.add(some)
    return ErrorFeedback(format, statistics).quantize(weight)


def error_ratio(format, weight, seen, unseen):
    """Of the outputs' squared error, to that of rounding."""
    ours, rounded = (
        (unseen @ (codec(format).dequantize(encoded, COLUMNS) - weight).T).square().sum()
        for encoded in (calibrated(format, weight, seen), codec(format).quantize(weight))
    )
    return ours / rounded


@pytest.mark.parametrize("size", GROUP_SIZES)
@pytest.mark.parametrize("format", GROUPED, ids=lambda format: format.name)
def test_errors_cancel_on_inputs_that_it_has_not_seen(format, size):
    assert error_ratio(format.in_groups_of(size), torch.randn(24, COLUMNS), *correlated(2000)) < 0.4


def test_the_products_of_wide_inputs_are_whole():
    statistics, inputs = InputStatistics(1100), torch.randn(30, 1100)
    for some in inputs.split(20):
        statistics.add(some)
    torch.testing.assert_close(statistics.products(), inputs.T @ inputs, atol=1e-4, rtol=0)


def test_scales_favour_the_columns_with_large_inputs():
    inputs = torch.randn(2, 4000, COLUMNS)
    inputs[..., ::32] *= 100
    assert error_ratio(SYM_INT4, torch.randn(64, COLUMNS), *inputs) < 0.3


def test_chance_correlations_of_few_tokens_do_no_harm():
    assert (
        error_ratio(SYM_INT4, torch.randn(64, COLUMNS), torch.randn(100, COLUMNS), torch.eye(COLUMNS)) < 1.1
    )


@pytest.mark.parametrize("silent", [slice(0, 40), slice(None)])
def test_columns_without_inputs_keep_their_weights(silent):
    inputs = torch.randn(1000, COLUMNS)
    inputs[:, silent] = 0
    assert error_ratio(SYM_INT4, torch.randn(64, COLUMNS), inputs, torch.eye(COLUMNS)) < 1.2


@pytest.mark.parametrize("format", GROUPED, ids=lambda format: format.name)
def test_groups_of_zeros_stay_zero(format):
    weight = torch.randn(4, COLUMNS)
    weight[0], weight[1, : format.group_size] = 0, 0
    values = codec(format).dequantize(calibrated(format, weight, correlated(500)[0]), COLUMNS)
    assert values.isfinite().all()
    assert not values[weight == 0].any()
