"""How a run drafts tokens ahead."""

from dataclasses import dataclass, replace

from xpu_llm.base.run import Limits, ParallelConfig
from xpu_llm.quant.formats import Precision
from xpu_llm.spec.model import ModelSpec


@dataclass(frozen=True)
class Speculation:
    most_drafts: int = 15  # for one request in one step; with its own token they fill a tile and a graph
    looks_up: bool = True
    # For prompt lookup: the shortest match that counts, and the length beyond which a match is no better.
    least_match: int = 1
    most_match: int = 16


@dataclass(frozen=True)
class DraftSpec:
    """The small model, which runs whole on the first rank."""

    model: ModelSpec
    precision: Precision

    def limits(self, run: Limits) -> Limits:
        context = min(run.max_model_len, self.model.short_context or self.model.context_length)
        alone = replace(run, max_model_len=context, parallel=ParallelConfig())
        return replace(alone, swaps=False, second_tier_bytes=0, images=None)
