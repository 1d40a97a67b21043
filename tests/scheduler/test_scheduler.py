from hypothesis import given, settings
from hypothesis import strategies as st

from xpu_llm.scheduler.cache_group import FullAttentionGroup
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import Scheduler

BLOCK = 4


def next_token(context):
    return hash(tuple(context)) % 3


class Simulation:
    """Runs plans on a cache whose slots hold the context that wrote them, and checks every read."""

    def __init__(self, blocks=32, budget=16, running=4, reuse=True):
        self.group = FullAttentionGroup(blocks, BLOCK, reuse)
        self.scheduler = Scheduler([self.group], budget, running)
        self.budget, self.running = budget, running
        self.slots, self.requests, self.finished, self.scored = {}, [], {}, {}

    def add(self, prompt, max_tokens, **options):
        self.requests.append(Request(len(self.requests), list(prompt), max_tokens, **options))
        self.scheduler.add(self.requests[-1])
        return self.requests[-1]

    def step(self):
        plan = self.scheduler.schedule()
        assert 0 < sum(len(row.token_ids) for row in plan.rows) <= self.budget
        assert len(plan.rows) <= self.running
        written = [
            (self._slot(row, p), self._context(row, p))
            for row in plan.rows
            for p in range(row.start, row.end)
        ]
        assert len(dict(written)) == len(written), "two writers for one slot"
        self.slots.update(written)
        for row in plan.rows:
            assert all(self.slots[self._slot(row, p)] == self._context(row, p) for p in range(row.end))
            assert all(row.start <= position < row.end for position in row.scored)
            self.scored.setdefault(row.request_id, []).extend(row.scored)
        tokens = {
            row.request_id: [next_token(self._context(row, row.end - 1))] for row in plan.rows if row.samples
        }
        finished = self.scheduler.commit(plan, tokens)
        assert not finished.keys() & self.finished.keys()
        self.finished |= finished
        return [(row.request_id, row.start, row.end) for row in plan.rows]

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.requests:
                return
            self.step()
        raise AssertionError("a request starves")

    def _slot(self, row, position):
        return row.block_tables[0][position // BLOCK], position % BLOCK

    def _context(self, row, position):
        return self.requests[row.request_id].tokens[: position + 1]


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


arrivals = st.tuples(
    st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=8), st.integers(0, 12), st.booleans()
)


@settings(max_examples=300)
@given(
    events=st.lists(arrivals | st.just("step") | st.integers(0, 9), min_size=5, max_size=40),
    blocks=st.integers(8, 14),
    budget=st.integers(1, 24),
    running=st.integers(1, 6),
)
def test_any_traffic_reads_the_right_cache_ends_once_and_leaks_nothing(events, blocks, budget, running):
    simulation, aborted = Simulation(blocks, budget, running), set()
    for event in events:
        if isinstance(event, tuple):
            shared, own, max_tokens, scores = event
            simulation.add([0] * shared + own, max_tokens, scores_prompt=scores)
        elif isinstance(event, int):
            aborted |= {event} & simulation.scheduler.requests.keys()
            simulation.scheduler.remove(event)
        elif simulation.scheduler.requests:
            simulation.step()
    simulation.finish()
    assert simulation.group.pool.free_count == blocks
    assert simulation.finished.keys() == set(range(len(simulation.requests))) - aborted
    for request in (simulation.requests[index] for index in simulation.finished):
        expected = request.tokens[: request.prompt_length]
        for _ in range(request.max_tokens):
            expected.append(next_token(expected))
        assert request.tokens == expected
        assert simulation.scored[request.id] == list(
            range(request.prompt_length - 1 if request.scores_prompt else 0)
        )
