"""Which draft tokens get into a step. All times here are given, not measured."""

import random
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import FixedCosts
from xpu_llm.engine.speculation.alignment import Alignment
from xpu_llm.engine.speculation.costs import StepCosts
from xpu_llm.engine.speculation.drafts import LOOKUP_PRIORS, Acceptance, Draft, DraftBudget
from xpu_llm.engine.speculation.lookup import add_looked_up, longest_match
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.scheduler.request import Request
from xpu_llm.spec.speculation import Speculation

PASSAGE = list(range(100, 160))
LIKE_A_CPU, LIKE_A_GPU = FixedCosts(30, 10), FixedCosts(30, 0.1)


def looked_up(tokens, users=1, costs=LIKE_A_CPU, acceptance=None, spare=200, alignment=None):
    budget = DraftBudget(costs, users, users, spare)
    draft = Draft(Request(0, array("i", tokens), 99), EngineRequest((), 99), acceptance or Acceptance(), 15)
    draft.alignment = alignment or draft.alignment
    add_looked_up(draft, Speculation(), budget.least_chance)
    return draft.tokens[: budget.best([draft])[0][0]]


# With these ids, bytes also match across the borders of tokens.
@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), max_size=30), st.integers(1, 3), st.integers(3, 6))
def test_the_match_is_the_latest_of_the_longest(tokens, least, most):
    def length(end):
        return max(n for n in range(end + 1) if tokens[end - n : end] == tokens[len(tokens) - n :])

    matches = [(min(length(end), most), end) for end in range(1, len(tokens)) if length(end) >= least]
    after, found = longest_match(tokens, least, most)
    assert (min(found, most), after) == max(matches, default=(0, 0))


def test_a_match_that_reaches_the_end_goes_round():
    assert looked_up([7, 8, 9] * 9, costs=LIKE_A_GPU) == [7, 8, 9] * 5


def copied(source, reply):
    """What is drafted after the reply, which has been watched token by token."""
    alignment = Alignment()
    for length in range(len(reply) + 1):
        drafted = looked_up([*source, 0, *reply[:length]], costs=LIKE_A_GPU, alignment=alignment)
    return drafted


@pytest.mark.parametrize("edit", [[], [1], [1, 2, 3], [*PASSAGE[20:22], 1]], ids=str)
def test_a_copy_goes_on_where_it_was_after_an_edit(edit):
    """Though the token after the edit occurs again later."""
    assert copied([*PASSAGE, PASSAGE[22], 9], [*PASSAGE[:20], *edit, PASSAGE[22]]) == PASSAGE[23:38]


def test_a_name_that_was_replaced_is_drafted_as_its_replacement():
    source = [*PASSAGE[:10], 1, 2, *PASSAGE[10:20], 1, 2, *PASSAGE[20:24], 1, 7, *PASSAGE[24:]]
    expected = [*PASSAGE[15:20], 3, *PASSAGE[20:24], 1, 7, *PASSAGE[24:27]]
    assert copied(source, [*PASSAGE[:10], 3, *PASSAGE[10:15]]) == expected


@given(st.lists(st.integers(0, 3), max_size=60), st.lists(st.integers(0, 3), max_size=60))
def test_any_text_can_be_followed(source, reply):
    assert set(copied(source, reply)) <= {0, 1, 2, 3}


def test_longer_matches_give_longer_drafts():
    none, short, long = (looked_up([*PASSAGE, 0, *PASSAGE[:length]]) for length in (1, 3, 30))
    assert (none, short, long) == ([], PASSAGE[3 : 3 + len(short)], PASSAGE[30 : 30 + len(long)])
    assert 0 < len(short) < 5 < len(long)


def test_drafts_shrink_with_the_load_unless_tokens_are_cheap():
    tokens = [*PASSAGE, 0, *PASSAGE[:6]]
    lengths = [len(looked_up(tokens, users)) for users in (1, 4, 64)]
    assert lengths[0] > lengths[1] > lengths[2] == 0
    assert len(looked_up(tokens, 64, LIKE_A_GPU)) > lengths[0]
    assert len(looked_up(tokens, 64, LIKE_A_GPU, spare=2)) == 2


def test_drafts_stop_while_they_are_wrong_and_come_back():
    tokens, acceptance = [*PASSAGE, 0, *PASSAGE[:30]], Acceptance()
    for _ in range(40):
        acceptance.lookup.add(len(LOOKUP_PRIORS) - 1, was_right=False)
    assert not looked_up(tokens, acceptance=acceptance)
    for _ in range(300):
        acceptance.fade()
    assert looked_up(tokens, acceptance=acceptance)


@pytest.mark.parametrize(
    "seconds", [lambda n: max(0.04, 0.012 * n), lambda n: 0.003 if n == 1 else 0.006], ids=["hinge", "step"]
)
def test_costs_are_learned_through_noise_and_stalls(seconds):
    costs, generator = StepCosts(), random.Random(0)
    for step in range(600):
        size = generator.choice([1, 1, 1, 2, 4, 8, 16])
        costs.add(size, seconds(size) * generator.uniform(0.95, 1.05) + (step % 100 == 50))
    for size in (1, 2, 4, 8, 16):
        assert costs.seconds(size) == pytest.approx(seconds(size), rel=0.15)


def test_a_stall_does_not_keep_drafts_out_for_good():
    costs, tokens = StepCosts(), [*PASSAGE, 0, *PASSAGE[:3]]
    for size, seconds in ((1, 0.04), (8, 0.6), *[(1, 0.04)] * 5):
        costs.add(size, seconds)
    assert not looked_up(tokens, costs=costs)
    for _ in range(500):
        costs.add(1, 0.04)
    assert looked_up(tokens, costs=costs)


def test_a_draft_model_that_was_slow_once_is_tried_again():
    costs = StepCosts()
    costs.add(1, 0.5)
    for _ in range(300):
        costs.skip()
    assert costs.seconds(1) < 0.005
    costs.add(1, 0.005)
    assert costs.seconds(1) == pytest.approx(0.005, rel=0.1)
