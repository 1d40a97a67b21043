import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support.ops import REFERENCE, ints, sample
from xpu_llm.backends.interface import NO_TOKEN, Scores

DRAWS = 200
EVENLY = (torch.arange(DRAWS) + 0.5) / DRAWS
HISTORY = (3, 9, 9, 20, 3, 36, 36, 36)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        pytest.param({"temperature": 0.6, "top_k": 5}, marks=pytest.mark.slow),
        pytest.param({"temperature": 2.0, "top_p": 0.7}, marks=pytest.mark.slow),
        pytest.param({"temperature": 1.5, "min_p": 0.2}, marks=pytest.mark.slow),
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.7},
    ],
)
def test_draws_follow_the_distribution_of_transformers(backend, settings):
    logits = 2 * torch.randn(1, 37)
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    chain = transformers.LogitsProcessorList(
        make(settings[k]) for k, make in processors.items() if k in settings
    )
    expected = chain(torch.tensor([HISTORY]), logits.clone()).softmax(1)[0]
    shares = (
        sample(backend, logits.repeat(DRAWS, 1), EVENLY, HISTORY, **settings).bincount(minlength=37) / DRAWS
    )
    assert_close(shares, expected, atol=1 / DRAWS, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1e-40},
        {"temperature": 100.0, "top_k": 1},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.0, "top_k": 5000},
        {"temperature": 1.0, "presence_penalty": -2.0, "frequency_penalty": -1.5, "prompt_length": 3},
        {"repetition_penalty": 0.1, "frequency_penalty": 2.0},
        {"temperature": 1.0, "given_token": 17},
    ],
)
def test_tokens_equal_the_reference(backend, settings):
    logits, uniform = 3 * torch.randn(30, 1003), torch.rand(30)
    expected = sample(REFERENCE, logits, uniform, HISTORY, **settings)
    assert torch.equal(sample(backend, logits, uniform, HISTORY, **settings), expected)


def test_the_ends_of_the_uniform_range_draw_kept_tokens(backend):
    logits = torch.tensor([[0.0, 5, 4, 1, -1]]).repeat(2, 1)
    assert sample(backend, logits, torch.tensor([0, 1 - 2**-24]), temperature=1.0, top_k=2).tolist() == [1, 2]


def test_greedy_takes_the_lowest_token_among_equals(backend):
    assert sample(backend, torch.tensor([[-3.0, -1, -2, -1]]), torch.zeros(1)).tolist() == [1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite_give_no_token(backend, temperature):
    logits = torch.randn(4, 50)
    logits[0, 49], logits[1, 0], logits[2, 20] = torch.nan, torch.inf, -torch.inf
    tokens = sample(backend, logits, torch.rand(4), temperature=temperature)
    assert (tokens == NO_TOKEN).tolist() == [True, True, True, False]


def test_log_probabilities(backend):
    logits, tokens = 5 * torch.randn(5, 1003), ints(7, 1002, 0, 3, NO_TOKEN)
    scores = Scores(ints(20, 0, 3, -1, 2), torch.ones(5), torch.full((5, 20), -1).int(), torch.ones(5, 20))
    backend.log_probabilities(ints(5), logits, tokens, scores)
    expected = logits.log_softmax(1)
    for row, wanted in enumerate((20, 0, 3)):
        assert_close(scores.chosen[row], expected[row, tokens[row]])
        assert_close(scores.top_values[row, :wanted], expected[row].topk(wanted).values)
        assert scores.top_tokens[row, :wanted].tolist() == expected[row].topk(wanted).indices.tolist()
    assert scores.chosen[3:].tolist() == [1, 1]
