"""The scheduler and the runner together: jobs go in, and each step yields updates."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Protocol

from msgspec.structs import replace

from xpu_llm.backends.interface import NO_TOKEN
from xpu_llm.engine.messages import Job, Setup, Stats, Submit, Token, Update
from xpu_llm.engine.open_grammars import OpenGrammars
from xpu_llm.engine.sampler import Pick
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import Scheduler, make_group
from xpu_llm.scheduler.step_plan import Row, StepPlan
from xpu_llm.spec.caches import Cache

_NOT_FINITE = (
    "The model produced logits that are NaN or infinite. If the weights or the KV cache are float16, "
    "their range may be too small for this model: try --dtype bfloat16."
)


class StepRunner(Protocol):
    """A `Runner`, or the `Team` of several."""

    caches: dict[Cache, int]  # each with its blocks in the swap space
    short_context: int | None

    def start(
        self, plan: StepPlan, chosen: Mapping[int, Sequence[int]], picks: Sequence[Pick]
    ) -> Callable[[], list[Token]]: ...


class Engine:
    """A step is `launch`, then `collect`. Jobs come and go between the two calls too, in a pipeline."""

    def __init__(self, setup: Setup, runner: StepRunner) -> None:
        groups = [
            make_group(cache, setup.limits, setup.reuse_prefixes, swap_blocks)
            for cache, swap_blocks in runner.caches.items()
        ]
        self.scheduler = Scheduler(groups, setup.limits, runner.short_context)
        self.grammars = OpenGrammars(setup.limits)
        self._runner = runner
        self._stages = setup.limits.split.pipeline
        self._overlap = setup.overlap and self._stages == 1  # a pipeline overlaps its steps anyway
        self._jobs: dict[int, Job] = {}
        self._submitted_at: dict[int, float] = {}  # until a request's first step
        self._queued_seconds: dict[int, float] = {}  # from then on
        self._in_flight: deque[tuple[StepPlan, Callable[[], list[Token]]]] = deque()
        self._has_launched = False
        self._ahead: list[Row] = []
        self._chosen: dict[int, list[int]] = {}  # by the latest step
        self._ended_early: list[Update] = []  # by their grammars, before any step

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._in_flight or self._ended_early)

    @property
    def has_work(self) -> bool:
        """Whether steps are due. Waiting for a grammar is no work, and must not look like a hang."""
        return self.busy and bool(self._has_launched or self._in_flight or not self.grammars.compiling)

    def stats(self, card_peak_bytes: int | None = None) -> Stats:
        scheduler, running = self.scheduler, self.scheduler.running_count
        usage = max(group.pool.held_share for group in scheduler.groups)
        return Stats(running, len(self._jobs) - running, usage, scheduler.preemptions, card_peak_bytes)

    def submit(self, message: Submit) -> None:
        job = message.job
        tokens = array("i", job.prompt)  # a tenth of a list's size, which counts in a long queue
        request = Request(message.request_id, tokens, job.max_tokens, job.stop_tokens, job.scores_prompt)
        request.is_held = job.grammar is not None
        request.resume(message.reply, message.scored)
        self.scheduler.add(request)
        self._jobs[request.id] = replace(job, prompt=())
        self._submitted_at[request.id] = time.monotonic()

    def abort(self, request_id: int) -> None:
        for by_request in (self._jobs, self._submitted_at, self._queued_seconds):
            by_request.pop(request_id, None)
        self.scheduler.remove(request_id)
        self.grammars.drop(request_id)

    def launch(self) -> None:
        """Starts a step, if there is work."""
        self._prepare_grammars()
        ahead, self._ahead = self._ahead, []
        in_flight = {row.request_id for plan, _ in self._in_flight for row in plan.rows}
        plan = self.scheduler.schedule(ahead, in_flight)
        self._has_launched = bool(plan.rows)
        for request_id in self._submitted_at.keys() & {row.request_id for row in plan.rows}:
            self._queued_seconds[request_id] = time.monotonic() - self._submitted_at.pop(request_id)
        if plan.rows:
            self._in_flight.append((plan, self._runner.start(plan, self._chosen, self._picks(plan))))

    def collect(self) -> list[Update]:
        """Waits for the oldest step, unless another could start first."""
        ended, self._ended_early = self._ended_early, []
        if self.grammars.compiling and not (self._in_flight or ended):
            self.grammars.wait_briefly()
        if not self._in_flight or (self._has_launched and len(self._in_flight) < self._stages):
            return ended
        plan, wait = self._in_flight.popleft()
        if self._overlap:
            self._ahead = self.scheduler.plan_ahead(plan)
        return ended + self._commit(plan, wait())

    def _prepare_grammars(self) -> None:
        """Only a request with a place to run gets a matcher, so a long queue holds none."""
        for request_id, error in self.grammars.take_finished():
            request = self.scheduler.requests[request_id]
            request.is_held = False
            if error is None and not self.grammars.compiled[request_id].is_complete:
                continue
            if error is None and request.unscored:
                request.max_tokens = 0
            else:
                self._ended_early.append(
                    Update(request_id, finish_reason=None if error else "stop", error=error)
                )
                self.abort(request_id)
        for request in self.scheduler.next_in_line():
            if request.is_held:
                reply = request.tokens[request.prompt_length :]
                if not self.grammars.start(request.id, self._jobs[request.id], reply):
                    break

    def _commit(self, plan: StepPlan, picked: list[Token]) -> list[Update]:
        tokens = iter(picked)
        updates: dict[int, Update] = {}
        for row in plan.rows:
            scored, generated = list(islice(tokens, len(row.scored))), list(islice(tokens, row.samples))
            if row.request_id not in self._jobs:  # it was aborted meanwhile
                continue
            if any(token.id == NO_TOKEN for token in scored + generated):
                updates[row.request_id] = Update(row.request_id, error=_NOT_FINITE)
                self.abort(row.request_id)
            else:
                reused = self.scheduler.requests[row.request_id].reused or 0
                queued = self._queued_seconds[row.request_id]
                updates[row.request_id] = Update(
                    row.request_id, scored, generated, reused, queued_seconds=queued
                )
        self._chosen = {
            request_id: [token.id for token in update.generated] for request_id, update in updates.items()
        }
        for request_id, reason in self.scheduler.commit(plan, self._chosen).items():
            updates[request_id].finish_reason = reason
        for request_id, update in updates.items():
            if request_id in self.grammars.compiled:
                self._follow_grammar(update)
            if update.finish_reason or update.error:
                self.abort(request_id)
        return [u for u in updates.values() if u.scored or u.generated or u.finish_reason or u.error]

    def _follow_grammar(self, update: Update) -> None:
        if update.finish_reason == "stop" or not (update.generated or update.finish_reason):
            return
        grammar = self.grammars.compiled[update.request_id]
        grammar.advance([token.id for token in update.generated])
        if grammar.is_complete:
            update.finish_reason = "stop"
        elif update.finish_reason is None:
            update.error = grammar.error

    def _picks(self, plan: StepPlan) -> list[Pick]:
        picks: list[Pick] = []
        first_row = 0
        for row in plan.rows:
            job, request = self._jobs[row.request_id], self.scheduler.requests[row.request_id]
            tokens = request.tokens
            for position in row.scored:
                picks.append(Pick(first_row + position - row.start, job.alternatives, tokens[position + 1]))
            first_row += row.length
            if row.samples:
                history = tokens if job.sampling.has_penalty else ()
                settings = job.sampling, history, request.prompt_length, len(tokens)
                grammar = self.grammars.compiled.get(request.id)
                mask = grammar.mask if grammar else b""
                # Without a mask, a grammar still waits for the token after which it binds.
                goes_on = not mask and (grammar or len(tokens) - request.prompt_length < job.min_tokens)
                steering = job.logit_bias, mask, job.stop_tokens if goes_on else frozenset[int]()
                picks.append(Pick(first_row - 1, job.alternatives, None, *settings, *steering))
        return picks
