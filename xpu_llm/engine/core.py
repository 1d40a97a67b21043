"""The scheduler and the runner together: requests go in, and each step yields outputs."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from xpu_llm.backends.ops import NO_TOKEN
from xpu_llm.engine.adjustments import adjustments_after
from xpu_llm.engine.open_grammars import OpenGrammars
from xpu_llm.engine.pooling import PooledSums
from xpu_llm.engine.row_inputs import RequestInputs, RowInputs, describe_inputs
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.engine.speculation.model_drafter import ModelDrafter
from xpu_llm.engine.speculation.mtp import MtpDrafter
from xpu_llm.engine.speculation.speculator import Speculator
from xpu_llm.engine.step_runner import StepRunner
from xpu_llm.ipc.messages import Counts, EngineOutput, EngineRequest, Stats, Submit, Token, WorkerConfig
from xpu_llm.scheduler.request import FinishReason, Request
from xpu_llm.scheduler.scheduler import Scheduler, make_group
from xpu_llm.scheduler.step_plan import Row, StepPlan

_NOT_FINITE = (
    "The model produced logits that are NaN or infinite. If the weights or the KV cache are float16, "
    "their range may be too small for this model: try --dtype bfloat16."
)


class _Step(NamedTuple):
    plan: StepPlan
    inputs: Mapping[int, RowInputs]
    started: float
    wait: Callable[[], list[Token]]


class Engine:
    """A step is `launch`, then `collect`. Requests come and go between the two calls too, in a pipeline."""

    def __init__(self, config: WorkerConfig, runner: StepRunner, drafter: ModelDrafter | None = None) -> None:
        """`drafter` is a draft model."""
        groups = [
            make_group(cache, config.limits, config.reuse_prefixes, swap_blocks, saved)
            for (cache, swap_blocks), saved in zip(runner.caches.items(), runner.saved, strict=True)
        ]
        self.scheduler = Scheduler(groups, config.limits, runner.short_context)
        self.grammars = OpenGrammars(config.limits)
        self._runner = runner
        self._stages = config.limits.parallel.pipeline
        self._speculator: Speculator | None = None
        if runner.model.mtp_layers:
            drafter = MtpDrafter(self.scheduler, runner, runner.model)
        if config.speculation is not None:
            self._speculator = Speculator(self.scheduler, config.speculation, drafter)
        # A pipeline overlaps its steps anyway, and drafts must wait for the tokens that they follow.
        self._overlap = config.overlap and self._stages == 1 and self._speculator is None
        self._requests: dict[int, EngineRequest] = {}
        self._steered: set[int] = set()  # the requests that need more than their sampling settings
        self._inputs: dict[int, RequestInputs] = {}  # of the requests that bring more than tokens
        self._pooled = PooledSums() if runner.model.pools else None
        self._submitted_at: dict[int, float] = {}  # until a request's first step
        self._queued_seconds: dict[int, float] = {}  # from then to its first output
        self._in_flight: deque[_Step] = deque()
        self._has_launched = False
        self._ahead: list[Row] = []
        self._chosen: dict[int, Sequence[int]] = {}  # by the latest step
        self._ended_early: list[EngineOutput] = []  # before any step

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight or self._ended_early)

    @property
    def has_work(self) -> bool:
        """Whether steps are due. Waiting for a grammar is no work, and must not look like a hang."""
        return self.busy and bool(self._has_launched or self._in_flight or not self.grammars.compiling)

    def stats(self, gpu_peak_bytes: int | None = None) -> Stats:
        scheduler, running = self.scheduler, self.scheduler.running_count
        usage = max(group.pool.held_share for group in scheduler.groups)
        counts = replace(
            self._speculator.counts if self._speculator else Counts(), preemptions=scheduler.preemptions
        )
        return Stats(running, len(self._requests) - running, usage, counts, gpu_peak_bytes)

    def submit(self, message: Submit) -> None:
        engine_request = message.request
        if engine_request.images and (fault := self._runner.tower_fault):
            self._ended_early.append(EngineOutput(message.request_id, error=fault))
            return
        tokens = array("i", engine_request.prompt)  # a tenth of a list's size, which counts in a long queue
        request = Request(
            message.request_id,
            tokens,
            engine_request.max_tokens,
            engine_request.stop_tokens,
            engine_request.scores_prompt,
        )
        request.is_held = engine_request.grammar is not None
        request.cache_salt, request.parent = engine_request.cache_salt, engine_request.parent
        if RequestInputs.are_needed(engine_request):
            self._inputs[request.id] = RequestInputs(self._runner.model, engine_request)
            describe_inputs(request, engine_request, self._runner.model)
        request.resume(message.reply, message.scored)
        self.scheduler.add(request)
        self._requests[request.id] = replace(engine_request, prompt=())
        if (
            engine_request.sampling.has_penalty
            or engine_request.logit_bias
            or engine_request.min_tokens
            or engine_request.grammar is not None
        ):
            self._steered.add(request.id)
        self._submitted_at[request.id] = time.monotonic()

    def abort(self, request_id: int) -> None:
        for by_request in (self._requests, self._inputs, self._submitted_at, self._queued_seconds):
            by_request.pop(request_id, None)
        self._steered.discard(request_id)
        self.scheduler.remove(request_id)
        self.grammars.drop(request_id)
        if self._speculator:
            self._speculator.drop(request_id)
        if self._pooled:
            self._pooled.drop(request_id)

    def launch(self) -> None:
        """Starts a step, if there is work."""
        self._prepare_grammars()
        ahead, self._ahead = self._ahead, []
        in_flight = {row.request_id for step in self._in_flight for row in step.plan.rows}
        plan = self.scheduler.schedule(ahead, in_flight)
        self._has_launched = bool(plan.rows)
        if not plan.rows:
            return
        if self._submitted_at:
            for request_id in self._submitted_at.keys() & {row.request_id for row in plan.rows}:
                self._queued_seconds[request_id] = time.monotonic() - self._submitted_at.pop(request_id)
        if self._speculator:
            plan = self._speculator.with_drafts(plan, self._requests, self.grammars.compiled)
        started, requests = time.perf_counter(), self.scheduler.requests
        inputs = {
            row.request_id: own.of_row(row, requests[row.request_id].tokens)
            for row in (plan.rows if self._inputs else ())
            if (own := self._inputs.get(row.request_id))
        }
        wait = self._runner.start(plan, self._chosen, self._logits_requests(plan), inputs)
        self._in_flight.append(_Step(plan, inputs, started, wait))

    def collect(self) -> list[EngineOutput]:
        """Waits for the oldest step, unless another could start first."""
        ended, self._ended_early = self._ended_early, []
        if self.grammars.compiling and not (self._in_flight or ended):
            self.grammars.wait_briefly()
        if not self._in_flight or (self._has_launched and len(self._in_flight) < self._stages):
            return ended
        plan, inputs, started, wait = self._in_flight.popleft()
        if self._overlap:
            self._ahead = self.scheduler.plan_ahead(plan)
        sampled = wait()
        seconds = time.perf_counter() - started
        self.scheduler.allow_saves(self._runner.may_save)
        if self._pooled:
            return ended + self._record(
                plan, self._pooled.outputs(plan.rows, inputs, sampled, self.scheduler.requests)
            )
        outputs = self._commit(plan, sampled)
        if self._speculator:
            is_usual = not (any(plan.swaps) or any(own.tiles for own in inputs.values()))
            self._speculator.learn(plan, self._chosen, seconds if is_usual else None)
        return ended + outputs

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
                    EngineOutput(request_id, finish_reason=None if error else "stop", error=error)
                )
                self.abort(request_id)
        for request in self.scheduler.next_in_line():
            if request.is_held:
                reply = request.tokens[request.prompt_length :]
                if not self.grammars.start(
                    request.id, self._requests[request.id], reply, request.is_low_priority
                ):
                    break

    def _commit(self, plan: StepPlan, sampled: list[Token]) -> list[EngineOutput]:
        requests, outputs, end = self.scheduler.requests, [], 0
        chosen: dict[int, Sequence[int]] = {}
        for row in plan.rows:
            request_id = row.request_id
            if row.samples and not (row.scored or row.drafts) and (token := sampled[end]).id != NO_TOKEN:
                end += 1
                if request_id in requests:  # or it was aborted meanwhile
                    chosen[request_id] = (token.id,)
                    outputs.append(EngineOutput(request_id, (), (token,)))
                continue
            first, end = end, end + len(row.scored) + row.samples + row.drafts
            if request_id in requests:
                outputs += (own := _outputs(row, sampled[first:end], requests[request_id]))
                chosen[request_id] = [token.id for output in own for token in output.generated]
                if own and own[-1].error:
                    self.abort(request_id)
        self._chosen = chosen
        return self._record(plan, outputs)

    def _record(self, plan: StepPlan, outputs: list[EngineOutput]) -> list[EngineOutput]:
        if self._queued_seconds:
            self._note_first_outputs(outputs)
        finished = self.scheduler.commit(plan, self._chosen)
        if finished or self.grammars.compiled:
            self._note_ends(outputs, finished)
        return outputs

    def _note_first_outputs(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if output.request_id in self._queued_seconds:
                output.queued_seconds = self._queued_seconds.pop(output.request_id)
                output.reused_tokens = self.scheduler.requests[output.request_id].reused or 0

    def _note_ends(self, outputs: list[EngineOutput], finished: Mapping[int, FinishReason]) -> None:
        last = {output.request_id: output for output in outputs}
        for request_id in last.keys() & {*finished, *self.grammars.compiled}:
            (output := last[request_id]).finish_reason = finished.get(request_id)
            if output.error:
                output.finish_reason = None
            if request_id in self.grammars.compiled:
                self._follow_grammar(output)
            if output.finish_reason or output.error:
                self.abort(request_id)

    def _follow_grammar(self, output: EngineOutput) -> None:
        if output.finish_reason == "stop" or not (output.generated or output.finish_reason):
            return
        grammar = self.grammars.advance(output.request_id, self._chosen.get(output.request_id, ()))
        if grammar.is_complete:
            output.finish_reason = "stop"
        elif output.finish_reason is None:
            output.error = grammar.error

    def _logits_requests(self, plan: StepPlan) -> list[LogitsRequest]:
        logits_requests: list[LogitsRequest] = []
        step_tokens = 0
        for row in plan.rows:
            request = self._requests[row.request_id]
            offset = step_tokens - row.start  # from a position to its step row
            step_tokens = offset + row.end
            if row.scored:
                tokens = self.scheduler.requests[row.request_id].tokens
                logits_requests += (
                    LogitsRequest(offset + at, request.top_logprobs, tokens[at + 1]) for at in row.scored
                )
            if not row.samples:
                continue
            if row.drafts or row.request_id in self._steered:
                drafts, grammar = (
                    row.token_ids[row.length - row.drafts :],
                    self.grammars.compiled.get(row.request_id),
                )
                each = adjustments_after(self.scheduler.requests[row.request_id], request, drafts, grammar)
                for at, adjustments in enumerate(each, row.end - row.drafts):
                    logits_requests.append(
                        LogitsRequest(
                            offset + at - 1, request.top_logprobs, None, request.sampling, at, adjustments
                        )
                    )
            else:
                logits_requests.append(
                    LogitsRequest(step_tokens - 1, request.top_logprobs, None, request.sampling, row.end)
                )
        return logits_requests


def _outputs(row: Row, sampled: list[Token], request: Request) -> list[EngineOutput]:
    """One for each new token, so that the server sees the same with drafts as without.

    They end with the first token that stops the reply or differs from its draft. A token follows from the
    seed, the position and the tokens before it, so drafts change none, at any temperature.
    """
    scored, generated = sampled[: len(row.scored)], sampled[len(row.scored) :]
    outputs = []
    for token, draft in zip(generated, row.token_ids[len(row.token_ids) - row.drafts :], strict=False):
        if token.id != draft or draft in request.stop_tokens:
            break
        outputs.append(EngineOutput(request.id, (), (token,)))
    final = generated[len(outputs) :][:1]
    if any(token.id == NO_TOKEN for token in scored + final):
        return [*outputs, EngineOutput(row.request_id, error=_NOT_FINITE)]
    is_silent = not (scored or final or (request.max_tokens == 0 and row.end == request.prompt_length))
    return outputs if is_silent else [*outputs, EngineOutput(request.id, scored, final)]
