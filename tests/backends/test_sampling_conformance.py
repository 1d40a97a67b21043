import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.support import slow
from tests.support.ops import REFERENCE, ints, sample
from xpu_llm.backends.ops import NO_TOKEN, Logprobs

DRAWS = 200
EVENLY = (torch.arange(DRAWS) + 0.5) / DRAWS
HISTORY = (3, 9, 9, 20, 3, 36, 36, 36)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        *slow(
            {"temperature": 0.6, "top_k": 5},
            {"temperature": 2.0, "top_p": 0.7},
            {"temperature": 1.5, "min_p": 0.2},
            {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.7},
        ),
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
        {"temperature": 5.0, "top_n_sigma": 1.5, "top_k": 30, "top_p": 0.9, "bias": {3: 9.0}},
        {"temperature": 1.0, "presence_penalty": -2.0, "frequency_penalty": -1.5, "prompt_length": 3},
        {"repetition_penalty": 0.1, "frequency_penalty": 2.0},
        {"temperature": 1.0, "given_token": 17},
        {"bias": {3: 9.0, 1002: 8.5, 0: -4.0}, "repetition_penalty": 1.2, "frequency_penalty": -0.5},
        {"temperature": 0.9, "top_k": 40, "bias": dict.fromkeys(range(2, 1003), -5.0)},
    ],
)
def test_tokens_equal_the_reference(backend, settings):
    logits, uniform = 3 * torch.randn(30, 1003), torch.rand(30)
    expected = sample(REFERENCE, logits, uniform, HISTORY, **settings)
    assert torch.equal(sample(backend, logits, uniform, HISTORY, **settings), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 100.0},
        {"temperature": 9.0, "top_n_sigma": 1.0},
        {"temperature": 1.0, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 1.0, "top_p": 0.0, "bias": {3: 100.0, 9: 100.0}},
        {"temperature": 1e-40, "repetition_penalty": 100.0, "frequency_penalty": -2.0},
    ],
)
def test_a_masked_token_is_never_drawn(backend, settings):
    logits, uniform = 3 * torch.randn(12, 1003), torch.rand(12)
    allowed = torch.rand(12, 1003) < torch.tensor([0.5, 0.01, 0]).repeat(4)[:, None]
    allowed[range(12), [0, 31, 32, 1002, 63, 991, 36, 500, 1002, 1, 20, 31]] = True
    logits[~allowed] += 200
    uniform[:6] = torch.tensor([0, 0, 0, 1 - 2**-24, 1 - 2**-24, 1 - 2**-24])
    tokens = sample(backend, logits, uniform, HISTORY, allowed=allowed, **settings)
    assert allowed[range(12), tokens].all()
    expected = sample(REFERENCE, logits, uniform, HISTORY, allowed=allowed, **settings)
    assert torch.equal(tokens[6:], expected[6:])  # at the very ends, rounding decides


@pytest.mark.parametrize("temperature", [0.0, 2.0])
def test_the_largest_biases_ban_and_force(backend, temperature):
    logits, uniform = torch.randn(8, 50), torch.rand(8)
    logits[:, 7] = 20
    assert 7 not in sample(backend, logits, uniform, temperature=temperature, bias={7: -100.0})
    assert set(sample(backend, logits, uniform, temperature=temperature, bias={49: 100.0}).tolist()) == {49}


def test_a_mask_hides_no_broken_logit_and_changes_none(backend):
    logits = torch.tensor([[torch.nan, 1, 2], [9, 1, 2]])
    allowed = torch.tensor([False, True, True])
    assert sample(backend, logits, torch.zeros(2), allowed=allowed, bias={1: 5.0}).tolist() == [NO_TOKEN, 1]
    assert logits[1].tolist() == [9, 1, 2]


def test_the_ends_of_the_uniform_range_draw_kept_tokens(backend):
    logits = torch.tensor([[0.0, 5, 4, 1, -1]]).repeat(2, 1)
    assert sample(backend, logits, torch.tensor([0, 1 - 2**-24]), temperature=1.0, top_k=2).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("deviations", "kept"), [(0.1, {4}), (0.8, {1, 4}), (1.3, {0, 1, 4}), (-1, {*range(8)})]
)
def test_top_n_sigma_keeps_what_is_near_the_best_at_any_temperature(backend, deviations, kept):
    logits = torch.tensor([[6.5, 7.5, 4, 4, 9, 4, 3, 2]]).repeat(16, 1)  # their deviation is 2.25
    tokens = sample(backend, logits, (torch.arange(16) + 0.5) / 16, temperature=100.0, top_n_sigma=deviations)
    assert set(tokens.tolist()) == kept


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
    scores = Logprobs(ints(20, 0, 3, -1, 2), torch.ones(5), torch.full((5, 20), -1).int(), torch.ones(5, 20))
    backend.log_probabilities(ints(5), logits, tokens, scores)
    expected = logits.log_softmax(1)
    for row, wanted in enumerate((20, 0, 3)):
        assert_close(scores.chosen[row], expected[row, tokens[row]])
        assert_close(scores.top_values[row, :wanted], expected[row].topk(wanted).values)
        assert scores.top_tokens[row, :wanted].tolist() == expected[row].topk(wanted).indices.tolist()
    assert scores.chosen[3:].tolist() == [1, 1]
