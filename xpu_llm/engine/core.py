"""The scheduler and the runner together: jobs go in, and each step yields updates."""

from itertools import islice

from xpu_llm.backends.interface import NO_TOKEN
from xpu_llm.engine.messages import Job, Setup, Update
from xpu_llm.engine.runner import Runner
from xpu_llm.engine.sampler import Pick
from xpu_llm.scheduler.cache_group import FullAttentionGroup
from xpu_llm.scheduler.request import Request
from xpu_llm.scheduler.scheduler import Scheduler, StepPlan

_NOT_FINITE = (
    "The model produced logits that are NaN or infinite. If the weights or the KV cache are float16, "
    "their range may be too small for this model: try --dtype bfloat16."
)


class Engine:
    def __init__(self, setup: Setup, runner: Runner) -> None:
        limits = setup.limits
        group = FullAttentionGroup(limits.kv_blocks, limits.block_size, setup.reuse_prefixes)
        self.scheduler = Scheduler([group], limits.max_num_batched_tokens, limits.sequences_per_step)
        self._runner = runner
        self._jobs: dict[int, Job] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, request_id: int, job: Job) -> None:
        self._jobs[request_id] = job
        self.scheduler.add(
            Request(request_id, list(job.prompt), job.max_tokens, job.stop_tokens, job.scores_prompt)
        )

    def abort(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)
        self.scheduler.remove(request_id)

    def step(self) -> list[Update]:
        plan = self.scheduler.schedule()
        self._runner.forward(plan)
        tokens = iter(self._runner.sampler.run(self._picks(plan)))

        updates: dict[int, Update] = {}
        for row in plan.rows:
            scored, generated = list(islice(tokens, len(row.scored))), list(islice(tokens, row.samples))
            if any(token.id == NO_TOKEN for token in scored + generated):
                updates[row.request_id] = Update(row.request_id, error=_NOT_FINITE)
                self.abort(row.request_id)
            else:
                reused = self.scheduler.requests[row.request_id].reused or 0
                updates[row.request_id] = Update(row.request_id, scored, generated, reused)
        chosen = {
            request_id: [token.id for token in update.generated] for request_id, update in updates.items()
        }
        for request_id, reason in self.scheduler.commit(plan, chosen).items():
            updates[request_id].finish_reason = reason
            del self._jobs[request_id]
        return [u for u in updates.values() if u.scored or u.generated or u.finish_reason or u.error]

    def _picks(self, plan: StepPlan) -> list[Pick]:
        picks: list[Pick] = []
        first_row = 0
        for row in plan.rows:
            job, tokens = self._jobs[row.request_id], self.scheduler.requests[row.request_id].tokens
            for position in row.scored:
                picks.append(Pick(first_row + position - row.start, job.alternatives, tokens[position + 1]))
            first_row += len(row.token_ids)
            if row.samples:
                picks.append(
                    Pick(first_row - 1, job.alternatives, None, job.sampling, tokens, len(job.prompt))
                )
        return picks
