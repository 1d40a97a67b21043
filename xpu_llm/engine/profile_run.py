"""The largest step that a run admits, for measuring its memory before any request does."""

from collections.abc import Sequence

from xpu_llm.base.run import MAX_LOGPROBS, Limits
from xpu_llm.base.sampling import Sampling
from xpu_llm.engine.sampler import LogitsAdjustments, LogitsRequest
from xpu_llm.layers.caches import Cache, PagedCache
from xpu_llm.scheduler.step_plan import Blocks, Row, StateBlocks, StepPlan, Swaps


def largest_step(limits: Limits, caches: Sequence[Cache]) -> tuple[StepPlan, list[LogitsRequest]]:
    """Prompts that end at the full context, all in the same blocks, and a full slice of costly sampling."""

    def blocks(cache: Cache, row: int) -> Blocks:
        if isinstance(cache, PagedCache):
            return tuple(index % cache.blocks for index in range(limits.blocks_per_request))
        return StateBlocks(row, row)

    context = limits.max_model_len
    tokens = min(limits.max_num_batched_tokens, limits.sequences_per_step * context)
    lengths = [min(context, tokens - first) for first in range(0, tokens, context)]
    tables = [tuple(blocks(cache, row) for cache in caches) for row in range(len(lengths))]
    rows = tuple(
        Row(-1, context - length, context, (0,) * length, own, range(0), True)
        for length, own in zip(lengths, tables, strict=True)
    )
    sampling = Sampling(temperature=1.0, top_k=50, top_p=0.9, repetition_penalty=1.1)
    adjustments = LogitsAdjustments([0] * context, bias={0: 1}, barred=frozenset([0]))
    logits_request = LogitsRequest(0, MAX_LOGPROBS, None, sampling, context, adjustments)
    return StepPlan(rows, (Swaps(),) * len(caches)), [logits_request] * limits.logit_rows
