"""A rough speed for one user: decoding reads the weights once per token, and does little else."""

from xpu_llm.memory.plan import Plan
from xpu_llm.memory.table import weight_bytes_per_token

# What llama.cpp reaches on a B70, and ipex-llm's own build of it on a B580 under Windows.
# docs/planning.md gives the errors.
_SHARE_OF_BANDWIDTH = 0.6


def tokens_per_second(plan: Plan) -> float | None:
    """At a short context, and without the collectives. Ranks read side by side; stages take turns."""
    gpu = plan.config.budget.gpu
    if gpu is None or gpu.bytes_per_second is None:
        return None
    stages: dict[int, int] = {}
    for shard in plan.tables:
        read = weight_bytes_per_token(plan.config.model, plan.precision, shard)
        stages[shard.stage] = max(stages.get(shard.stage, 0), read)
    return _SHARE_OF_BANDWIDTH * gpu.bytes_per_second / sum(stages.values())
