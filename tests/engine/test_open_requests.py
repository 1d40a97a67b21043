from dataclasses import replace

import pytest

from tests.support.engines import LIMITS
from xpu_llm.ipc.messages import EngineOutput, EngineRequest, Failed, Token
from xpu_llm.supervisor.open_requests import OpenRequests

CRASH, KILL = Failed("crashed", 1), Failed("killed", 1, from_outside=True)


class Ledger:
    """Requests are known by their prompt's one token."""

    def __init__(self, count):
        self.requests, self.errors = OpenRequests(LIMITS), {}
        for index in range(count):
            self.requests.add(
                EngineRequest([index], 100), lambda output, index=index: self._note(index, output)
            )
        self._restart()

    @property
    def submitted(self):
        return [message.request.prompt[0] for message in self._sent]

    def generate(self, tokens):
        for message in list(self._sent):
            ended = len(message.reply) + tokens >= message.request.max_tokens
            self._sent = [] if ended else self._sent
            self.requests.deliver(
                EngineOutput(message.request_id, [], [Token(1)] * tokens, 0, "length" if ended else None)
            )

    def lose(self, failure, running=None):
        self.requests.engine_lost(failure, self._sent[:running][-1].request_id)
        self._restart()

    def _restart(self):
        self._sent = []
        self.requests.engine_ready(lambda message: self._sent.append(message), LIMITS)

    def _note(self, index, output):
        assert output.finish_reason is None
        if output.error:
            self.errors[index] = output.error


def test_suspects_run_alone_in_turn_until_one_fails():
    ledger = Ledger(4)
    ledger.lose(CRASH, running=3)
    assert ledger.submitted == [0, 1, 2, 3]
    ledger.lose(CRASH, running=3)
    assert ledger.submitted == [0]
    ledger.generate(4)
    assert ledger.submitted == [1]
    ledger.lose(CRASH)
    assert (list(ledger.errors), ledger.submitted) == ([1], [0, 2, 3])


def test_a_job_that_only_waited_is_no_suspect():
    ledger = Ledger(2)
    for _ in range(2):
        ledger.lose(CRASH, running=1)
    ledger.generate(4)
    assert (ledger.errors, ledger.submitted) == ({}, [0, 1])


@pytest.mark.parametrize(
    ("failure", "tokens_between", "survived"), [(CRASH, 1, 1), (CRASH, 4, 10), (KILL, 0, 3), (KILL, 1, 10)]
)
def test_how_many_failures_a_lone_job_survives(failure, tokens_between, survived):
    ledger = Ledger(1)
    for _ in range(survived):
        ledger.lose(failure)
        ledger.generate(tokens_between)
    assert not ledger.errors
    ledger.lose(failure)
    assert bool(ledger.errors) == (survived < 10)


def test_the_queue_is_bounded_in_tokens_too():
    requests = OpenRequests(replace(LIMITS, max_model_len=4096, max_num_seqs=1, max_queued_requests=8))
    long = EngineRequest([1] * 4000, 1)
    assert requests.has_room_for([long] * 50)
    for _ in range(3):
        assert requests.has_room_for([long])
        requests.add(long, print)
    assert not requests.has_room_for([long])
    assert requests.has_room_for([EngineRequest([1], 1)] * 6)
    assert not requests.has_room_for([EngineRequest([1], 1)] * 7)


def test_grammars_and_biases_count_in_the_queue():
    requests = OpenRequests(replace(LIMITS, max_model_len=4096, max_num_seqs=1, max_queued_requests=8))
    requests.add(EngineRequest([0], 1), print)
    assert requests.has_room_for([EngineRequest([0], 1, grammar=" " * 2000, logit_bias={1: 1})] * 8)
    assert not requests.has_room_for([EngineRequest([0], 1, grammar=" " * 50_000)])
    assert not requests.has_room_for([EngineRequest([0], 1, logit_bias=dict.fromkeys(range(100), 1))] * 8)
