"""Several ranks as one runner. Rank 0 sends each step's plan to the others, and all run their part of it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NoReturn

from xpu_llm.distributed.rendezvous import Rendezvous
from xpu_llm.engine.row_inputs import NO_INPUTS, RowInputs
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.ipc.channel import Channel
from xpu_llm.ipc.messages import Message, Ping, Token, WorkerConfig, frame
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.scheduler.step_plan import Row, StepPlan


class Loaded(Message):
    rank: int
    swap_blocks: list[int]  # by cache
    saved: list[list[bytes | None]]


class RunStep(Message):
    plan: StepPlan
    chosen: dict[int, list[int]]
    logits_requests: list[LogitsRequest]
    inputs: dict[int, RowInputs]


class Follow(Message):
    next_tokens: list[int]


class RunDraft(Message):
    rows: list[Row]
    hidden_rows: list[int]
    logits_requests: list[LogitsRequest]


class Sampled(Message):
    tokens: list[Token]


class DistributedRunner:
    def __init__(
        self, config: WorkerConfig, runner: Runner, health: WorkerHealth, rendezvous: Rendezvous
    ) -> None:
        """Waits until every rank has loaded."""
        self.caches, self.short_context = dict(runner.caches), runner.short_context
        self.saved, self.model, self.tower_fault = runner.saved, runner.model, runner.tower_fault
        self._runner, self._health, self._split = runner, health, config.limits.parallel
        self._followers: dict[int, Channel] = {}
        with health.waiting():
            for connection in rendezvous.followers():
                channel = Channel(connection, Loaded | Sampled | Ping)
                loaded = channel.receive()
                assert isinstance(loaded, Loaded)
                self._followers[loaded.rank] = channel
                for cache, blocks in zip(runner.caches, loaded.swap_blocks, strict=True):
                    self.caches[cache] = min(self.caches[cache], blocks)
                # A crash may have come when only some ranks had saved their part of a block.
                self.saved = [
                    [own if own == other else None for own, other in zip(*slots, strict=True)]
                    for slots in zip(self.saved, loaded.saved, strict=True)
                ]
        # Or the last stage, unable to send many scores, would block the stage before it and so this rank.
        self._reader = ThreadPoolExecutor(1, "tokens")
        self._newest_requests: deque[int] = deque(maxlen=self._split.pipeline)

    def start(
        self,
        plan: StepPlan,
        chosen: Mapping[int, Sequence[int]],
        logits_requests: Sequence[LogitsRequest],
        inputs: Mapping[int, RowInputs] = NO_INPUTS,
    ) -> Callable[[], list[Token]]:
        """In a pipeline it runs this rank's stage at once, and the function waits for the last stage."""
        needed = {row.request_id: list(chosen[row.request_id]) for row in plan.rows if not row.token_ids}
        self._tell(RunStep(plan, needed, list(logits_requests), dict(inputs)))
        wait = self._runner.start(plan, chosen, logits_requests, inputs)
        self._newest_requests.append(plan.newest_request)
        self._health.newest_request.value = max(self._newest_requests)
        if self._split.pipeline == 1:
            return wait
        sampled = self._reader.submit(self._followers[self._split.sampling_rank].receive)
        wait()
        return partial(self._tokens, sampled)

    @property
    def may_save(self) -> bool:
        return self._runner.may_save

    def follow(self, next_tokens: Sequence[int]) -> None:
        self._tell(Follow(list(next_tokens)))
        self._runner.follow(next_tokens)

    def draft(
        self, rows: Sequence[Row], hidden_rows: Sequence[int], logits_requests: Sequence[LogitsRequest]
    ) -> list[Token]:
        self._tell(RunDraft(list(rows), list(hidden_rows), list(logits_requests)))
        return self._runner.draft(rows, hidden_rows, logits_requests)

    def call_the_roll(self) -> None:
        """While no step runs. It returns only if every rank is alive."""
        self._tell(Ping())
        with self._health.waiting():
            for channel in self._followers.values():
                channel.receive()

    def _tell(self, message: Message) -> None:
        framed = frame(message)
        with self._health.waiting():
            for channel in self._followers.values():
                channel.send(framed)

    def _tokens(self, sampled: Future[Message]) -> list[Token]:
        with self._health.waiting():
            message = sampled.result()
        assert isinstance(message, Sampled)
        return message.tokens


def follow(config: WorkerConfig, runner: Runner, health: WorkerHealth, rendezvous: Rendezvous) -> NoReturn:
    with health.waiting():
        leader = Channel(rendezvous.leader(), RunStep | Follow | RunDraft | Ping)
        leader.send(Loaded(config.rank, list(runner.caches.values()), runner.saved))
    while True:
        with health.waiting():
            message = leader.receive()
        match message:
            case RunStep():
                tokens = runner.start(message.plan, message.chosen, message.logits_requests, message.inputs)()
                if config.rank == config.limits.parallel.sampling_rank:
                    leader.send(Sampled(tokens))
            case Follow():
                runner.follow(message.next_tokens)
            case RunDraft():
                runner.draft(message.rows, message.hidden_rows, message.logits_requests)
            case _:
                leader.send(message)
