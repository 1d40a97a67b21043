"""What the engine asks of a `Runner`, or of the `DistributedRunner` of several."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from xpu_llm.engine.row_inputs import NO_INPUTS, RowInputs
from xpu_llm.engine.sampler import LogitsRequest
from xpu_llm.ipc.messages import Token
from xpu_llm.layers.caches import Cache
from xpu_llm.scheduler.step_plan import Row, StepPlan
from xpu_llm.spec.model import ModelSpec


class StepRunner(Protocol):
    caches: dict[Cache, int]  # each with its blocks in the swap space
    saved: list[list[bytes | None]]  # by cache: what each slot of the second tier held at the start
    short_context: int | None
    model: ModelSpec
    tower_fault: str | None

    @property
    def may_save(self) -> bool:
        """Whether there is time for more copies to the second tier."""

    def start(
        self,
        plan: StepPlan,
        chosen: Mapping[int, Sequence[int]],
        logits_requests: Sequence[LogitsRequest],
        inputs: Mapping[int, RowInputs] = NO_INPUTS,
    ) -> Callable[[], list[Token]]: ...

    def follow(self, next_tokens: Sequence[int]) -> None:
        """Shows the MTP head the step that has just ended, with the token after each of its own."""

    def draft(
        self, rows: Sequence[Row], hidden_rows: Sequence[int], logits_requests: Sequence[LogitsRequest]
    ) -> list[Token]:
        """A step of that head. Each row goes on from a hidden state of the step or the draft before."""
