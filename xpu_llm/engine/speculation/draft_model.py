"""Drafts with a small model, which has a cache of its own and reads a request only when drafts may pay."""

from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.engine.speculation.drafts import Draft
from xpu_llm.engine.speculation.model_drafter import ModelDrafter
from xpu_llm.engine.step_runner import StepRunner
from xpu_llm.ipc.messages import Token, WorkerConfig
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import kept_tokens, make_group, shared_prefix
from xpu_llm.scheduler.step_plan import Row, StepPlan, Swaps


class DraftModel(ModelDrafter):
    def __init__(self, config: WorkerConfig, runner: StepRunner, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self._limits, self._runner = config.limits, runner
        self._groups = [make_group(cache, config.limits, config.reuse_prefixes) for cache in runner.caches]
        # Each shares its request's tokens, and counts those that the small model has computed.
        self._shadows: dict[int, Request] = {}
        self._drafted: dict[int, list[int]] = {}  # the tokens that follow them in its cache

    def drop(self, request_id: int) -> None:
        self._drafted.pop(request_id, None)
        if (shadow := self._shadows.pop(request_id, None)) is not None:
            for group in self._groups:
                group.release(shadow)

    def _can_start(self, draft: Draft) -> bool:
        return len(draft.request.tokens) + draft.most <= self._limits.max_model_len

    def _step(self, drafts: list[Draft]) -> tuple[int, list[tuple[Draft, Token]]]:
        if not (rows := self._rows(drafts)):
            return 0, []
        plan = StepPlan(tuple(rows.values()), (Swaps(),) * len(self._groups))
        drafts = [draft for draft in drafts if draft.request.id in rows]
        tokens = self._runner.start(plan, {}, _logits_requests(drafts, plan))()
        for draft in drafts:
            if draft.tokens:
                self._drafted[draft.request.id] = list(draft.tokens)
            else:
                self._shadows[draft.request.id].computed = rows[draft.request.id].end
        sampling = [draft for draft in drafts if rows[draft.request.id].samples]
        return plan.tokens, list(zip(sampling, tokens, strict=True))

    def _rows(self, drafts: list[Draft]) -> dict[int, Row]:
        """A long prompt is read over several steps of the large model, so that no stream pauses for long."""
        rows, budget, groups = {}, self._limits.max_num_batched_tokens, self._groups
        for draft in drafts:
            if not budget or (shadow := self._shadow(draft, drafts)) is None:
                continue
            known = len(shadow.tokens) + len(draft.tokens)
            start = known - 1 if draft.tokens else shadow.computed
            end = min(known, start + budget)
            if not all(group.grow(shadow, end) for group in groups):
                if not draft.tokens:
                    self.drop(shadow.id)  # others may need its blocks
                continue
            if not draft.tokens:
                blocks = tuple(group.plan_row(shadow, start, end) for group in groups)
            elif all(group.takes_drafts(shadow) for group in groups):
                blocks = tuple(group.plan_draft_step(shadow, start) for group in groups)
            else:
                continue
            token_ids = tuple(draft.tokens[-1:] or shadow.tokens[start:end])
            rows[shadow.id] = Row(shadow.id, start, end, token_ids, blocks, range(0), end == known)
            budget -= end - start
        return rows

    def _shadow(self, draft: Draft, drafts: list[Draft]) -> Request | None:
        if (shadow := self._shadows.get(draft.request.id)) is None:
            return self._admit(draft.request, keep={other.request.id for other in drafts})
        if not draft.tokens:
            for draft_token in self._drafted.pop(shadow.id, ()):
                if shadow.computed >= shadow.reusable or draft_token != shadow.tokens[shadow.computed]:
                    break
                shadow.computed += 1
            shadow.computed = kept_tokens(self._groups, shadow, shadow.computed)
            for group in self._groups:
                group.commit(shadow)
        return shadow

    def _admit(self, request: Request, keep: set[int]) -> Request | None:
        shadow = Request(request.id, request.tokens, request.max_tokens, cache_salt=request.cache_salt)
        cached = shared_prefix(self._groups, shadow)[0]
        if not all(group.can_admit(shadow, cached) for group in self._groups):
            for other in self._shadows.keys() - keep:
                self.drop(other)
            return None
        for group in self._groups:
            group.admit(shadow, cached)
        shadow.computed, self._shadows[shadow.id] = cached, shadow
        return shadow


def _logits_requests(drafts: list[Draft], plan: StepPlan) -> list[LogitsRequest]:
    """With the request's own seed, so that the two models draw alike where they agree."""
    logits_requests, step_tokens = [], 0
    for draft, row in zip(drafts, plan.rows, strict=True):
        step_tokens += row.length
        if row.samples:
            logits_requests.append(LogitsRequest(step_tokens - 1, 0, None, draft.settings.sampling, row.end))
    return logits_requests
