"""Drafts with the model's MTP head, from the hidden states that the latest step has left."""

from collections.abc import Mapping, Sequence

from xpu_llm.engine.adjustments import adjustments_after
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.engine.speculation.drafts import Draft
from xpu_llm.engine.speculation.model_drafter import ModelDrafter
from xpu_llm.engine.step_runner import StepRunner
from xpu_llm.ipc.messages import Token
from xpu_llm.scheduler.scheduler import Scheduler
from xpu_llm.scheduler.step_plan import Row, StepPlan
from xpu_llm.spec.model import ModelSpec


class MtpDrafter(ModelDrafter):
    def __init__(self, scheduler: Scheduler, runner: StepRunner, model: ModelSpec) -> None:
        super().__init__(model.vocab_size)
        self._scheduler, self._runner, self._lags = scheduler, runner, model.mtp_lags
        self._hidden_rows: dict[int, int] = {}  # by request: the state that its next draft token follows

    def follow(self, plan: StepPlan, chosen: Mapping[int, Sequence[int]]) -> None:
        next_tokens: list[int] = []
        self._hidden_rows = {}
        for row in plan.rows:
            known, request = row.length - row.drafts, self._scheduler.requests.get(row.request_id)
            following = chosen.get(row.request_id, ())
            if following:
                self._hidden_rows[row.request_id] = len(next_tokens) + known + len(following) - 2
            elif request is not None and not row.samples:
                following = request.tokens[row.end : row.end + 1]
            own = [*row.token_ids[1:known], *following]
            next_tokens += own + [0] * (row.length - len(own))  # what follows a rejected draft is overwritten
        self._runner.follow(next_tokens)

    def _can_start(self, draft: Draft) -> bool:
        return draft.request.id in self._hidden_rows

    def _step(self, drafts: list[Draft]) -> tuple[int, list[tuple[Draft, Token]]]:
        planned = [(draft, row) for draft in drafts if (row := self._row(draft)) is not None]
        if not planned:
            return 0, []
        drafts, rows = [draft for draft, _ in planned], [row for _, row in planned]
        hidden_rows = [self._hidden_rows[row.request_id] for row in rows]
        self._hidden_rows = {row.request_id: index for index, row in enumerate(rows)}
        tokens = self._runner.draft(rows, hidden_rows, [*map(_logits_request, range(len(rows)), drafts)])
        return len(rows), list(zip(drafts, tokens, strict=True))

    def _row(self, draft: Draft) -> Row | None:
        known = draft.request.tokens
        position = len(known) - 2 + (0 if self._lags else len(draft.tokens))
        return self._scheduler.row_for_mtp(draft.request, position, (draft.tokens or known)[-1])


def _logits_request(step_row: int, draft: Draft) -> LogitsRequest:
    """With the request's own seed and settings, so that head and model draw alike where they agree."""
    position = len(draft.request.tokens) + len(draft.tokens)
    *_, adjustments = adjustments_after(draft.request, draft.settings, draft.tokens, draft.grammar)
    return LogitsRequest(step_row, 0, None, draft.settings.sampling, position, adjustments)
