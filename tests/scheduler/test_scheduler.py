import pytest

from tests.support.simulation import BLOCK, SimulatedCaches, next_token
from xpu_llm.base.run import Limits
from xpu_llm.layers.caches import PagedCache, StateCache
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import Scheduler, make_group


class Simulation:
    def __init__(
        self,
        blocks=32,
        budget=16,
        running=4,
        reuse=True,
        swap_blocks=0,
        others=(),
        short_context=None,
        slots=0,
        second_tier=None,
    ):
        limits, caches = (
            Limits(1, blocks * BLOCK, budget, running, BLOCK, blocks),
            [PagedCache(blocks), *others],
        )
        self._cache = SimulatedCaches(limits, caches, second_tier)
        pairs = zip(caches, self._cache.saved(slots), strict=True)
        groups = [make_group(cache, limits, reuse, swap_blocks, saved) for cache, saved in pairs]
        self.group, self.scheduler = groups[0], Scheduler(groups, limits, short_context)
        self.requests, self.finished = [], {}

    def add(self, prompt, max_tokens, **fields):
        self.requests.append(Request(len(self.requests), list(prompt), max_tokens, **fields))
        self.scheduler.add(self.requests[-1])
        return self.requests[-1]

    def step(self):
        plan = self.scheduler.schedule()
        self._cache.run(plan, {})
        sampled = (self.requests[row.request_id] for row in plan.rows if row.samples)
        self.finished |= self.scheduler.commit(plan, {r.id: [next_token(r.tokens)] for r in sampled})
        return [(row.request_id, row.start, row.end) for row in plan.rows]

    def step_with_drafts(self, request, right, wrong):
        """The request must run alone."""
        text = list(request.tokens)
        for _ in range(right + 1):
            text.append(next_token(text))
        chosen = text[len(request.tokens) :]
        plan = self.scheduler.with_drafts(self.scheduler.schedule(), {request.id: chosen[:-1] + [9] * wrong})
        self._cache.run(plan, {})
        self.scheduler.commit(plan, {request.id: chosen[: 1 + plan.rows[0].drafts]})

    def served(self, prompt, max_tokens=1, **fields):
        request = self.add(prompt, max_tokens, **fields)
        self.finish()
        return request

    def finish(self):
        return [row for _ in range(1000) if self.scheduler.requests for row in self.step()]


def test_running_requests_go_first_and_a_long_prompt_takes_the_rest():
    simulation = Simulation(budget=8)
    simulation.add([1, 2], 10)
    simulation.step()
    simulation.add(range(10, 30), 1)
    assert [simulation.step() for _ in range(3)] == [
        [(0, 2, 3), (1, 0, 7)],
        [(0, 3, 4), (1, 7, 14)],
        [(0, 4, 5), (1, 14, 20)],
    ]


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(budget=32)
    for last in (100, 101, 102):
        simulation.add([*range(9), last], 2)
    assert simulation.step() == [(0, 0, 10), (1, 8, 10), (2, 8, 10)]


def test_a_next_turn_reuses_the_reply_too_but_computes_its_last_token():
    simulation = Simulation()
    first = simulation.add(range(6), 10)
    simulation.finish()
    simulation.add(first.tokens[:12], 1)
    assert simulation.step() == [(1, 8, 12)]
    simulation.add([*first.tokens, 7], 1)
    assert simulation.step() == [(2, 12, 17)]


def test_only_equal_salts_share_a_prefix():
    simulation = Simulation(budget=64)
    for salt in (b"a", b"b", b"", b"a"):
        simulation.add(range(10), 1, cache_salt=salt)
    assert simulation.step() == [(0, 0, 10), (1, 0, 10), (2, 0, 10), (3, 8, 10)]


@pytest.mark.parametrize("scarce", [{"running": 4}, {"running": 16, "blocks": 8}], ids=["places", "blocks"])
def test_a_newcomer_need_not_wait_for_all_choices_of_a_request(scarce):
    simulation = Simulation(**scarce)
    for _ in range(12):
        simulation.add([1, 2, 3], 8, parent=7)
    for _ in range(3):
        simulation.step()
    newcomer = simulation.add([4, 5], 1)
    assert (newcomer.id, 0, 2) in simulation.step()
    simulation.finish()
    assert len(simulation.finished) == 13


def test_reuse_can_be_turned_off():
    simulation = Simulation(budget=32, reuse=False)
    simulation.add(range(10), 1)
    simulation.add(range(10), 1)
    assert simulation.step() == [(0, 0, 10), (1, 0, 10)]


def test_the_newest_request_is_preempted_and_resumes():
    simulation = Simulation(blocks=4)
    simulation.add(range(7), 8)
    simulation.add(range(10, 17), 8)
    assert [len(simulation.step()) for _ in range(3)] == [2, 2, 1]
    assert simulation.scheduler.preemptions == 1
    simulation.finish()
    assert list(simulation.finished.items()) == [(0, "length"), (1, "length")]


def test_an_abort_during_a_step_frees_the_blocks():
    simulation = Simulation()
    simulation.add(range(7), 8)
    plan = simulation.scheduler.schedule()
    simulation.scheduler.remove(0)
    assert simulation.scheduler.commit(plan, {0: [1]}) == {}
    assert simulation.group.pool.free_count == 32


@pytest.mark.parametrize(("swap_blocks", "resumed_at"), [(2, 8), (1, 0)])
def test_a_swapped_request_resumes_where_it_was_unless_the_space_is_full(swap_blocks, resumed_at):
    simulation = Simulation(blocks=4, reuse=False, swap_blocks=swap_blocks)
    simulation.add(range(7), 8)
    simulation.add(range(10, 17), 8)
    assert [row for row in simulation.finish() if row[0] == 1][2] == (1, resumed_at, 9)
    assert simulation.group.swap_pool.free_count == swap_blocks


def test_a_long_prompt_is_not_overtaken_while_it_waits_for_blocks():
    simulation = Simulation(blocks=8)
    simulation.add(range(8), 6)
    simulation.add(range(10, 38), 1)
    simulation.add([1], 1)
    simulation.finish()
    assert list(simulation.finished) == [0, 1, 2]


def test_planning_ahead_refers_to_tokens_not_yet_chosen_and_drops_who_stops():
    scheduler = Simulation().scheduler
    for index, max_tokens in enumerate([5, 1, 5]):
        scheduler.add(Request(index, [1, 2], max_tokens, frozenset([0])))
    first = scheduler.schedule()
    ahead = scheduler.plan_ahead(first)
    assert [(row.request_id, row.start, row.token_ids) for row in ahead] == [(0, 2, ()), (2, 2, ())]
    scheduler.commit(first, {0: [0], 1: [3], 2: [3]})
    scheduler.add(Request(3, [7], 1))
    second = scheduler.schedule(ahead)
    assert (second.rows[0], [row.request_id for row in second.rows]) == (ahead[1], [2, 3])


def test_an_id_that_is_open_is_refused_and_harms_nothing():
    simulation = Simulation()
    first = simulation.add(range(5), 3)
    with pytest.raises(ValueError, match="open already"):
        simulation.scheduler.add(Request(first.id, [1], 1))
    simulation.finish()
    assert (len(first.tokens), simulation.finished) == (8, {0: "length"})


def test_a_window_passes_over_a_long_request_and_the_next_turn_finds_it():
    simulation = Simulation(budget=8, others=[PagedCache(5, window=8)])
    first = simulation.add(range(100), 20)
    simulation.finish()
    simulation.add([*first.tokens, 7], 1)
    assert (simulation.scheduler.preemptions, simulation.step()) == (0, [(1, 116, 121)])


@pytest.mark.parametrize(("kept_of_prompt", "kept_of_reply", "starts_at"), [(41, 70, 108), (36, 0, 32)])
def test_an_agents_next_turn_starts_from_a_snapshot(kept_of_prompt, kept_of_reply, starts_at):
    simulation = Simulation(blocks=128, running=2, others=[StateCache(6, snapshots=4)])
    agents = [simulation.add(range(first, first + 41), 70) for first in (100, 200)]
    simulation.finish()
    turns = [simulation.add([*a.tokens[: kept_of_prompt + kept_of_reply], 7, 7], 1) for a in agents]
    simulation.finish()
    assert [turn.reused for turn in turns] == [starts_at] * 2


@pytest.mark.parametrize(("shared", "own"), [(600, 40), (600, 150), (300, 30), (900, 400)])
@pytest.mark.parametrize(("earlier", "slots"), [(0, 0), (9, 16)], ids=["new", "full, with a second tier"])
def test_a_second_request_finds_a_snapshot_near_the_end_of_a_shared_prefix(shared, own, earlier, slots):
    simulation = Simulation(blocks=1024, budget=256, others=[StateCache(12, snapshots=8)], slots=slots)
    for first in range(3000, 3000 + earlier):
        simulation.served(range(first, first + 50), 9)
    simulation.served([*range(shared), *range(1000, 1000 + own)], 40)
    missed = shared - simulation.served([*range(shared), *range(2000, 2000 + own)]).reused
    assert 0 <= missed < own * (3 if earlier else 1)


def test_a_second_chat_finds_a_snapshot_where_the_system_prompt_ends():
    simulation, stops = (
        Simulation(blocks=256, budget=256, others=[StateCache(12, snapshots=8)]),
        frozenset([90]),
    )
    simulation.served([*range(91), *range(1000, 1700)], stop_tokens=stops)
    assert simulation.served([*range(91), *range(2000, 2700)], stop_tokens=stops).reused == 88


def test_guesses_and_drafts_evict_none_of_the_promised_snapshots():
    simulation = Simulation(blocks=512, budget=256, running=2, others=[StateCache(11, snapshots=6)])
    earlier = [simulation.served(range(first, first + 30)) for first in (100, 200)]
    request = simulation.add(range(1000, 1246), 99)
    for _ in range(9):
        simulation.step_with_drafts(request, 2, 3)
    simulation.scheduler.remove(request.id)
    assert [simulation.served([*other.tokens[:29], 7]).reused for other in earlier] == [28, 28]


@pytest.mark.parametrize(
    ("spare", "right", "wrong", "again"), [(3, 1, 2, 0), (3, 2, 1, 0), (1, 2, 1, 2), (5, 9, 6, 2)]
)
def test_a_state_goes_back_to_the_last_that_was_written_before_a_wrong_draft(spare, right, wrong, again):
    simulation = Simulation(reuse=False, others=[StateCache(1 + spare, snapshots=0)])
    request = simulation.add(range(16), 30)
    simulation.step()
    simulation.step_with_drafts(request, right, wrong)
    assert simulation.step() == [(0, 17 + right - again, 18 + right)]


@pytest.mark.parametrize(
    "other", [PagedCache(40, window=64), StateCache(3, snapshots=2)], ids=["window", "state"]
)
def test_conversations_that_evict_each_other_go_on_from_the_second_tier(other):
    def reused(slots, salt=b""):
        simulation = Simulation(blocks=100, budget=64, running=1, others=[other], slots=slots)
        first, _ = (simulation.served(range(start, start + 300), 50) for start in (1000, 2000))
        turns = [*first.tokens, 7], [*first.tokens[:298], 7, 7]
        return [simulation.served(turn, cache_salt=salt).reused for turn in turns]

    assert reused(slots=400)[0] == 348
    assert reused(slots=400)[1] >= 292
    assert reused(slots=0)[0] == reused(slots=400, salt=b"other")[0] == 0


@pytest.mark.parametrize("others", [[], [PagedCache(40, window=64)], [StateCache(3, snapshots=2)]])
@pytest.mark.parametrize("steps", [12, 700], ids=["in the prompt", "in the reply"])
def test_a_new_scheduler_goes_on_from_what_the_last_one_saved(others, steps):
    settings = {"blocks": 500, "budget": 64, "running": 1, "others": others, "slots": 500, "second_tier": {}}
    request = (simulation := Simulation(**settings)).add(range(1000), 900)
    for _ in range(steps):
        simulation.step()
    assert Simulation(**settings).served(request.tokens).reused >= request.computed - 256 - 64


def test_a_second_tier_that_is_too_small_keeps_the_beginning():
    simulation = Simulation(blocks=100, budget=64, slots=50, second_tier=(tier := {}))
    simulation.served(range(390))
    simulation.served([1])
    assert Simulation(blocks=100, slots=50, second_tier=tier).served(range(390)).reused == 200


def test_a_short_shared_prefix_gets_a_snapshot_once_it_has_been_seen_twice():
    simulation = Simulation(budget=128, others=[StateCache(8, snapshots=4)])
    for own in (100, 200, 300):
        simulation.add([*range(22), *range(own, own + 30)], 1)
        simulation.finish()
    assert [request.reused for request in simulation.requests] == [0, 0, 20]


def test_a_swapped_state_and_window_resume_where_they_were():
    others = [PagedCache(8, window=3), StateCache(4, snapshots=0)]
    simulation = Simulation(blocks=4, swap_blocks=2, others=others)
    simulation.add(range(7), 8)
    simulation.add(range(10, 17), 8)
    assert [row for row in simulation.finish() if row[0] == 1][2] == (1, 8, 9)


def test_a_request_that_outgrows_the_short_context_is_computed_anew_and_shares_nothing_with_short_ones():
    simulation = Simulation(short_context=9)
    first = simulation.add(range(8), 4)
    assert simulation.finish() == [(0, 0, 8), (0, 8, 9), (0, 0, 10), (0, 10, 11)]
    simulation.add(first.tokens, 1)
    assert simulation.step() == [(1, 8, 12)]
