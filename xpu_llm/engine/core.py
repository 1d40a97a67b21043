"""The scheduler and the runner together: jobs go in, and each step yields updates."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from xpu_llm.backends.interface import NO_TOKEN
from xpu_llm.engine.open_grammars import OpenGrammars
from xpu_llm.engine.sampler import Pick, Steering
from xpu_llm.engine.speculation.drafts import Drafter
from xpu_llm.engine.speculation.lookup import PromptLookup
from xpu_llm.engine.speculation.speculator import Speculator
from xpu_llm.ipc.messages import Counts, Job, Setup, Stats, Submit, Token, Update
from xpu_llm.layers.caches import Cache
from xpu_llm.scheduler.request import FinishReason, Request
from xpu_llm.scheduler.scheduler import Scheduler, make_group
from xpu_llm.scheduler.step_plan import Row, StepPlan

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

    def __init__(self, setup: Setup, runner: StepRunner, drafter: Drafter | None = None) -> None:
        """With speculation and no `drafter`, drafts are looked up."""
        groups = [
            make_group(cache, setup.limits, setup.reuse_prefixes, swap_blocks)
            for cache, swap_blocks in runner.caches.items()
        ]
        self.scheduler = Scheduler(groups, setup.limits, runner.short_context)
        self.grammars = OpenGrammars(setup.limits)
        self._runner = runner
        self._stages = setup.limits.split.pipeline
        self._speculator: Speculator | None = None
        if (wanted := setup.speculation) is not None:
            self._speculator = Speculator(self.scheduler, drafter or PromptLookup(wanted), wanted.most_drafts)
        # A pipeline overlaps its steps anyway, and drafts must wait for the tokens that they follow.
        self._overlap = setup.overlap and self._stages == 1 and self._speculator is None
        self._jobs: dict[int, Job] = {}
        self._steered: set[int] = set()  # the jobs that need more than their sampling settings
        self._submitted_at: dict[int, float] = {}  # until a request's first step
        self._queued_seconds: dict[int, float] = {}  # from then to its first update
        self._in_flight: deque[tuple[StepPlan, Callable[[], list[Token]], float]] = deque()
        self._has_launched = False
        self._ahead: list[Row] = []
        self._chosen: dict[int, Sequence[int]] = {}  # by the latest step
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
        counts = replace(
            self._speculator.counts if self._speculator else Counts(), preemptions=scheduler.preemptions
        )
        return Stats(running, len(self._jobs) - running, usage, counts, card_peak_bytes)

    def submit(self, message: Submit) -> None:
        job = message.job
        tokens = array("i", job.prompt)  # a tenth of a list's size, which counts in a long queue
        request = Request(message.request_id, tokens, job.max_tokens, job.stop_tokens, job.scores_prompt)
        request.is_held = job.grammar is not None
        request.cache_salt, request.parent = job.cache_salt, job.parent
        request.resume(message.reply, message.scored)
        self.scheduler.add(request)
        self._jobs[request.id] = replace(job, prompt=())
        if job.sampling.has_penalty or job.logit_bias or job.min_tokens or job.grammar is not None:
            self._steered.add(request.id)
        self._submitted_at[request.id] = time.monotonic()

    def abort(self, request_id: int) -> None:
        for by_request in (self._jobs, self._submitted_at, self._queued_seconds):
            by_request.pop(request_id, None)
        self._steered.discard(request_id)
        self.scheduler.remove(request_id)
        self.grammars.drop(request_id)
        if self._speculator:
            self._speculator.drop(request_id)

    def launch(self) -> None:
        """Starts a step, if there is work."""
        self._prepare_grammars()
        ahead, self._ahead = self._ahead, []
        in_flight = {row.request_id for plan, _, _ in self._in_flight for row in plan.rows}
        plan = self.scheduler.schedule(ahead, in_flight)
        self._has_launched = bool(plan.rows)
        if not plan.rows:
            return
        if self._submitted_at:
            for request_id in self._submitted_at.keys() & {row.request_id for row in plan.rows}:
                self._queued_seconds[request_id] = time.monotonic() - self._submitted_at.pop(request_id)
        if self._speculator:
            plan = self._speculator.with_drafts(plan, self._jobs)
        started = time.perf_counter()
        self._in_flight.append((plan, self._runner.start(plan, self._chosen, self._picks(plan)), started))

    def collect(self) -> list[Update]:
        """Waits for the oldest step, unless another could start first."""
        ended, self._ended_early = self._ended_early, []
        if self.grammars.compiling and not (self._in_flight or ended):
            self.grammars.wait_briefly()
        if not self._in_flight or (self._has_launched and len(self._in_flight) < self._stages):
            return ended
        plan, wait, started = self._in_flight.popleft()
        if self._overlap:
            self._ahead = self.scheduler.plan_ahead(plan)
        picked = wait()
        seconds = time.perf_counter() - started
        updates = self._commit(plan, picked)
        if self._speculator:
            self._speculator.learn(plan, self._chosen, seconds)
        return ended + updates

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
                if not self.grammars.start(
                    request.id, self._jobs[request.id], reply, request.is_low_priority
                ):
                    break

    def _commit(self, plan: StepPlan, picked: list[Token]) -> list[Update]:
        requests, updates, end = self.scheduler.requests, [], 0
        chosen: dict[int, Sequence[int]] = {}
        for row in plan.rows:
            request_id = row.request_id
            if row.samples and not (row.scored or row.drafts) and (token := picked[end]).id != NO_TOKEN:
                end += 1
                if request_id in requests:  # or it was aborted meanwhile
                    chosen[request_id] = (token.id,)
                    updates.append(Update(request_id, (), (token,)))
                continue
            first, end = end, end + len(row.scored) + row.samples + row.drafts
            if request_id in requests:
                updates += (own := _updates(row, picked[first:end], requests[request_id]))
                chosen[request_id] = [token.id for update in own for token in update.generated]
                if own and own[-1].error:
                    self.abort(request_id)
        if self._queued_seconds:
            self._note_first_updates(updates)
        self._chosen = chosen
        finished = self.scheduler.commit(plan, chosen)
        if finished or self.grammars.compiled:
            self._note_ends(updates, finished)
        return updates

    def _note_first_updates(self, updates: list[Update]) -> None:
        for update in updates:
            if update.request_id in self._queued_seconds:
                update.queued_seconds = self._queued_seconds.pop(update.request_id)
                update.reused_tokens = self.scheduler.requests[update.request_id].reused or 0

    def _note_ends(self, updates: list[Update], finished: Mapping[int, FinishReason]) -> None:
        last = {update.request_id: update for update in updates}
        for request_id in last.keys() & {*finished, *self.grammars.compiled}:
            (update := last[request_id]).finish_reason = finished.get(request_id)
            if request_id in self.grammars.compiled:
                self._follow_grammar(update)
            if update.finish_reason or update.error:
                self.abort(request_id)

    def _follow_grammar(self, update: Update) -> None:
        if update.finish_reason == "stop" or not (update.generated or update.finish_reason):
            return
        grammar = self.grammars.advance(update.request_id, [token.id for token in update.generated])
        if grammar.is_complete:
            update.finish_reason = "stop"
        elif update.finish_reason is None:
            update.error = grammar.error

    def _picks(self, plan: StepPlan) -> list[Pick]:
        picks: list[Pick] = []
        step_tokens = 0
        for row in plan.rows:
            job = self._jobs[row.request_id]
            offset = step_tokens - row.start  # from a position to its step row
            step_tokens = offset + row.end
            if row.scored:
                tokens = self.scheduler.requests[row.request_id].tokens
                picks += (Pick(offset + at, job.alternatives, tokens[at + 1]) for at in row.scored)
            if not row.samples:
                continue
            if row.drafts or row.request_id in self._steered:
                for at, steering in self._steerings(row, job):
                    picks.append(Pick(offset + at - 1, job.alternatives, None, job.sampling, at, steering))
            else:
                picks.append(Pick(step_tokens - 1, job.alternatives, None, job.sampling, row.end))
        return picks

    def _steerings(self, row: Row, job: Job) -> Iterator[tuple[int, Steering]]:
        """For each position at which the row chooses a token."""
        request = self.scheduler.requests[row.request_id]
        history: Sequence[int] = request.tokens if job.sampling.has_penalty else ()
        if history and row.drafts:
            history = array("i", history) + array("i", row.token_ids[-row.drafts :])
        grammar = self.grammars.compiled.get(request.id)
        mask = grammar.mask if grammar else b""
        for position in range(row.end - row.drafts, row.end + 1):
            # Without a mask, a grammar still waits for the token after which it binds.
            goes_on = not mask and (grammar or position - request.prompt_length < job.min_tokens)
            barred = job.stop_tokens if goes_on else frozenset[int]()
            yield position, Steering(history, request.prompt_length, job.logit_bias, mask, barred)


def _updates(row: Row, picked: list[Token], request: Request) -> list[Update]:
    """One for each new token, so that the server sees the same with drafts as without.

    They end with the first token that stops the reply or differs from its draft. A token follows from the
    seed, the position and the tokens before it, so drafts change none, at any temperature.
    """
    scored, generated = picked[: len(row.scored)], picked[len(row.scored) :]
    updates = []
    for token, draft in zip(generated, row.token_ids[len(row.token_ids) - row.drafts :], strict=False):
        if token.id != draft or draft in request.stop_tokens:
            break
        updates.append(Update(request.id, (), (token,)))
    final = generated[len(updates) :][:1]
    if any(token.id == NO_TOKEN for token in scored + final):
        return [*updates, Update(row.request_id, error=_NOT_FINITE)]
    is_silent = not (scored or final or (request.max_tokens == 0 and row.end == request.prompt_length))
    return updates if is_silent else [*updates, Update(request.id, scored, final)]
