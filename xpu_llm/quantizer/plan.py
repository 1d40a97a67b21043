"""The sizes of a run of `xpu-llm quantize`, and the memory that it takes."""

from dataclasses import dataclass

from xpu_llm.backends.cpu.traits import CPU
from xpu_llm.base.run import RequestedLimits
from xpu_llm.base.search import largest
from xpu_llm.memory.budget import Budget
from xpu_llm.memory.buffer import Kind
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import smallest_plan
from xpu_llm.memory.reserves import GPU_DRIVER_BYTES
from xpu_llm.quant.formats import RequestedPrecision
from xpu_llm.quantizer.calibration_sizes import calibration_bytes, fitting_bytes, measuring_bytes
from xpu_llm.quantizer.text import CALIBRATION_SEQUENCES, HELD_OUT_SEQUENCES, SEQUENCE_TOKENS
from xpu_llm.spec.model import ModelSpec

_SAMPLED_AT_A_TIME = 16


@dataclass(frozen=True)
class QuantizingPlan:
    engine: Plan  # its reserves for a server cover the command's own process
    calibrates: bool
    on_gpu: bool = False

    @property
    def weights_bytes(self) -> int:
        return self.engine.host.by_kind[Kind.WEIGHTS]

    @property
    def calibration_bytes(self) -> int:
        if not self.calibrates:
            return 0
        plan = self.engine
        size = calibration_bytes(plan.config.model, plan.precision, CALIBRATION_SEQUENCES, plan.limits)
        return size + (GPU_DRIVER_BYTES if self.on_gpu else fitting_bytes(plan.config.model, plan.precision))

    @property
    def peak_bytes(self) -> int:
        plan = self.engine
        measuring = measuring_bytes(plan.config.model, plan.precision, HELD_OUT_SEQUENCES, plan.limits)
        return plan.host.peak_bytes + measuring + self.calibration_bytes

    @property
    def budget_bytes(self) -> int:
        return self.engine.config.budget.device_bytes

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.budget_bytes


def plan_quantizing(
    model: ModelSpec,
    precision: RequestedPrecision,
    budget: Budget,
    threads: int,
    calibrates: bool,
    samples: bool,
    on_gpu: bool = False,
    plain_tokenizer_bytes: int = 0,
) -> QuantizingPlan:
    """Where memory is short, fewer sequences are sampled at a time, which changes no token."""
    length = min(SEQUENCE_TOKENS, model.context_length)

    def planned(sequences: int) -> QuantizingPlan:
        limits = RequestedLimits(
            threads, length, length, sequences, users=sequences, max_queued_requests=0, state_snapshots=0
        )
        config = RunConfig(model, precision, limits, CPU, budget, plain_tokenizer_bytes=plain_tokenizer_bytes)
        return QuantizingPlan(smallest_plan(config), calibrates, on_gpu)

    return planned(largest(1, _SAMPLED_AT_A_TIME if samples else 1, lambda count: planned(count).fits))
