"""The request ledger, the engine and the scheduler together, over a runner that checks every plan."""

from collections import deque
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.support.engines import make_drafts_cheap
from tests.support.ops import attention_spec
from tests.support.simulation import BLOCK, SimulatedCaches, next_token
from xpu_llm.base.run import Limits
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.core import Engine
from xpu_llm.engine.speculation.draft_model import DraftModel
from xpu_llm.ipc.messages import Abort, EngineRequest, Failed, Token, WorkerConfig
from xpu_llm.layers.gated_delta_net import GatedDeltaNet
from xpu_llm.scheduler import paged_group, state_group
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.speculation import Speculation
from xpu_llm.supervisor.open_requests import OpenRequests

CONTEXT = 8 * BLOCK
POISON = 9
STOP = 4
WITH_HISTORY = Sampling(presence_penalty=1)
MIXERS = [*(attention_spec(1, 1, 2, window) for window in (None, 2, 5, 8)), GatedDeltaNet(1, 1, 1, 1, 2)]


class SimulatedDraftRunner:
    """It draft tokens wrong where the context's length is a multiple of three."""

    def __init__(self, limits, mixers):
        self.caches = dict.fromkeys((mixer.cache(limits) for mixer in mixers), 0)
        self._cache = SimulatedCaches(limits, self.caches)

    def start(self, plan, chosen, logits_requests):
        contexts = self._cache.run(plan, chosen)
        assert all(
            len(contexts[logits_request.step_row]) == logits_request.position
            for logits_request in logits_requests
        )
        return lambda: [
            Token(next_token(contexts[p.step_row]) + (p.position % 3 == 0), 0.0) for p in logits_requests
        ]


class CrashError(Exception):
    pass


class SimulatedRunner:
    may_save, model = True, ModelSpec("llama", 10, 2, (), 1, False, CONTEXT, "float32")

    def __init__(self, limits, mixers, swap_blocks, short_context, second_tier, slots):
        self.caches = dict.fromkeys((mixer.cache(limits) for mixer in mixers), swap_blocks)
        self.short_context = short_context
        self.newest_request = 0
        self._cache = SimulatedCaches(limits, self.caches, second_tier)
        self.saved = self._cache.saved(slots)

    def start(self, plan, chosen, logits_requests, inputs):
        self.newest_request = plan.newest_request
        contexts = self._cache.run(plan, chosen)
        if any(POISON in context for context in contexts):
            raise CrashError
        # A score is stood in for by the length of the context that it came from.
        tokens = [
            Token(
                next_token(contexts[p.step_row]) if p.given_token is None else p.given_token,
                len(contexts[p.step_row]),
            )
            for p in logits_requests
        ]
        for logits_request in logits_requests:
            if logits_request.given_token is None:
                assert (
                    tuple(logits_request.adjustments.history[: logits_request.position])
                    == contexts[logits_request.step_row]
                )
        return lambda: tokens


def expected(request):
    tokens = list(request.prompt)
    scored = [Token(token, at) for at, token in enumerate(tokens) if at and request.scores_prompt]
    generated = []
    while len(generated) < request.max_tokens:
        generated.append(Token(next_token(tokens), len(tokens)))
        tokens.append(generated[-1].id)
        if tokens[-1] in request.stop_tokens:
            return scored, generated, "stop"
    return scored, generated, "length"


class Client:
    def __init__(self, requests, request, leaves_after):
        self.request, self.scored, self.generated, self.end, self.left = request, [], [], None, False
        self._requests, self._leaves_after = requests, leaves_after
        self.id = requests.add(request, self._receive)

    def leave(self):
        self.left = self.end is None
        self._requests.abort(self.id)

    def _receive(self, output):
        assert (self.end, self.left) == (None, False), "an output came after the end"
        self.scored += output.scored
        self.generated += output.generated
        self.end = output.finish_reason or output.error
        if len(self.generated) == self._leaves_after:  # as at a stop string
            self.leave()


requests = st.builds(
    lambda shared, own, **rest: EngineRequest([0] * shared + own, sampling=WITH_HISTORY, **rest),
    shared=st.integers(0, 12),
    own=st.lists(st.integers(0, 1), min_size=1, max_size=6),
    max_tokens=st.sampled_from([14, 14, 9, 5, 1, 0]),
    stop_tokens=st.sampled_from([frozenset(), frozenset(), frozenset([STOP])]),
    scores_prompt=st.booleans(),
    parent=st.sampled_from([None, 0, 0, 1]),
)


class Server(RuleBasedStateMachine):
    """Messages wait in both directions, so aborts and crashes meet outputs that are under way."""

    @initialize(
        blocks=st.integers(8, 11),
        budget=st.integers(1, 24),
        running=st.integers(1, 6),
        swap_blocks=st.sampled_from([0, 4, 40]),
        overlap=st.booleans(),
        reuse=st.booleans(),
        mixers=st.lists(st.sampled_from(MIXERS), min_size=1, max_size=3),
        snapshots=st.sampled_from([0, 1, 4]),
        short_context=st.sampled_from([None, None, 13]),
        drafter=st.sampled_from([None, "lookup", *MIXERS[:2], MIXERS[-1]]),
        draft_states=st.sampled_from([0, 1, 5]),
        slots=st.sampled_from([0, 2, 7, 60]),
    )
    def start(self, blocks, budget, running, swap_blocks, overlap, reuse, snapshots, draft_states, **others):
        vars(self).update(others, second_tier={})
        self.config = WorkerConfig(
            "",
            None,
            "",
            None,
            Limits(
                1,
                CONTEXT,
                budget,
                running,
                BLOCK,
                blocks,
                state_snapshots=snapshots,
                draft_states=draft_states,
            ),
            reuse,
            overlap,
            speculation=self.drafter and Speculation(most_drafts=5),
        )
        self.swap_blocks, self.clients, self.requests = swap_blocks, [], OpenRequests(self.config.limits)
        self.kills, self.shrunk = 0, False
        self.restart(CONTEXT)

    @rule(batch=st.lists(requests, min_size=1, max_size=4), leaves_after=st.none() | st.integers(1, 14))
    def arrive(self, batch, leaves_after):
        self.clients += [Client(self.requests, request, leaves_after) for request in batch]

    @precondition(lambda self: self.clients)
    @rule(index=st.integers(0, 99))
    def arrive_again(self, index):
        """The same request under the same name: to the server they are two."""
        self.clients.append(Client(self.requests, self.clients[index % len(self.clients)].request, None))

    @precondition(lambda self: len(self.clients) > 3)
    @rule(length=st.integers(0, 9))
    def arrive_poisoned(self, length):
        self.clients.append(
            Client(self.requests, EngineRequest([0] * length + [POISON], 3, WITH_HISTORY), None)
        )

    @precondition(lambda self: self.clients)
    @rule(index=st.integers(0, 99))
    def leave(self, index):
        self.clients[index % len(self.clients)].leave()

    @rule(steps=st.integers(1, 12), delivers=st.booleans())
    def run(self, steps, delivers):
        for _ in range(steps):
            while self.to_engine:
                message = self.to_engine.popleft()
                if isinstance(message, Abort):
                    self.engine.abort(message.request_id)
                else:
                    self.engine.submit(message)
            try:
                self.engine.launch()
            except CrashError:
                self.deliver()
                self.lose(from_outside=False)
            self.to_server += self.engine.collect()
            self.blocks_are_accounted_for()
            if delivers:
                self.deliver()

    @rule(context=st.sampled_from([CONTEXT, CONTEXT, CONTEXT, 20]))
    def kill(self, context):
        self.kills += 1
        self.shrunk |= context < CONTEXT
        self.lose(from_outside=True, context=context)

    @invariant()
    def blocks_are_accounted_for(self):
        for group, cache in zip(self.engine.scheduler.groups, self.runner.caches, strict=True):
            assert group._holdings.keys() | group._swapped.keys() <= self.engine.scheduler.requests.keys()
            held = {
                block
                for h in group._holdings.values()
                for block in (
                    h.table[h.first :]
                    if hasattr(h, "table")
                    else (h.block, h.source, *h.pending.values(), *h.drafted.values())
                )
            }
            swapped = [block for blocks in group._swapped.values() for block in blocks]
            assert len(held - {None}) + group.pool.free_count == cache.blocks
            assert len(swapped) == len(set(swapped)) == self.swap_blocks - group.swap_pool.free_count
            if tier := group.second_tier:
                slots = {slot for h in group._holdings.values() for slot in getattr(h, "slots", {}).values()}
                slots |= {slot for slot, _ in (*tier._saves.values(), *tier._loads)}
                assert len(slots) + tier.pool.free_count == self.slots

    def teardown(self):
        if not hasattr(self, "requests"):
            return
        for _ in range(20_000):
            if not (self.requests or self.to_engine):
                break
            self.run(1, delivers=True)
        assert not self.requests, "a request starves"
        assert not self.engine.busy
        if self.drafter in MIXERS:
            assert all(group.pool.held_share == 0 for group in self.engine._speculator._drafter._groups)
        self.blocks_are_accounted_for()
        for client in self.clients:
            self.check(client)

    def check(self, client):
        scored, generated, reason = expected(client.request)
        assert client.scored == scored[: len(client.scored)]
        assert client.generated == generated[: len(client.generated)]
        if client.left:
            return
        if client.end is not None and "out of memory" in client.end:
            assert self.shrunk
            assert len(client.request.prompt) + len(generated) > 20
        elif POISON in client.request.prompt:
            assert "ran alone" in client.end
        elif "ran alone" in client.end:
            assert "killed" in client.end, "it was blamed for another's crash"
        else:
            assert (client.scored, client.generated, client.end) == (scored, generated, reason)

    def deliver(self):
        while self.to_server:
            self.requests.deliver(self.to_server.popleft())

    def lose(self, from_outside, context=CONTEXT):
        failure = Failed("killed" if from_outside else "crashed", 1, from_outside)
        self.requests.engine_lost(failure, self.runner.newest_request)
        self.restart(context)

    def restart(self, context):
        limits = replace(self.config.limits, max_model_len=context)
        self.to_engine, self.to_server = deque(), deque()
        self.runner = SimulatedRunner(
            limits, self.mixers, self.swap_blocks, self.short_context, self.second_tier, self.slots
        )
        drafter = None
        if self.drafter in MIXERS:
            drafter = DraftModel(self.config, SimulatedDraftRunner(limits, [self.drafter]), vocab_size=5)
        self.engine = Engine(self.config, self.runner, drafter)
        make_drafts_cheap(self.engine)
        self.requests.engine_ready(self.to_engine.append, limits)


@pytest.fixture(autouse=True)
def short_texts_are_saved(monkeypatch):
    for group in (paged_group, state_group):
        monkeypatch.setattr(group, "_TOKENS_BETWEEN_SAVES", 2 * BLOCK)
    monkeypatch.setattr(state_group, "_GUESSED_DISTANCES", (4, 12))


TestServer = Server.TestCase
TestServer.settings = settings(settings.default, max_examples=500, stateful_step_count=25)
