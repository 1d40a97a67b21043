"""Which GPUs a load needs, which format suits a model, and how many users a run holds at each context."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from xpu_llm.base.run import ParallelConfig, RequestedLimits
from xpu_llm.base.search import largest
from xpu_llm.memory.plan import Plan, RunConfig
from xpu_llm.memory.planner import GPU_STEP_TOKENS, plan, smallest_plan, useful_plan
from xpu_llm.memory.stages import with_stages
from xpu_llm.quant.formats import FLOAT_DTYPES, ROT4, SYM_INT8
from xpu_llm.spec.backends import BackendTraits
from xpu_llm.spec.devices import Gpu, catalogue

_GPU_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_MOST_DESKTOP_GPUS = 4
_MOST_USERS = 4096


@dataclass(frozen=True)
class Option:
    device: str  # its name in the catalogue
    plan: Plan  # the smallest that holds the load

    @property
    def flags(self) -> list[str]:
        """With the user's own, these plan this option."""
        low_bit, limits = self.plan.config.precision.low_bit, self.plan.limits
        values = {
            "--device": self.device,
            "--tensor-parallel-size": limits.parallel.tensor,
            "--load-in-low-bit": low_bit,
            "--max-model-len": limits.max_model_len,
            "--max-num-batched-tokens": limits.max_num_batched_tokens,
        }
        return [str(word) for flag, value in values.items() if value for word in (flag, value)]


def in_each_format(config: RunConfig) -> list[RunConfig]:
    """The user's format first, then the usual ones with fewer or more bits."""
    if not config.model.takes_low_bit:
        return [config]
    given = config.precision.low_bit
    floats = given if given in FLOAT_DTYPES else None
    names = dict.fromkeys((given, floats, SYM_INT8.name, ROT4.name))
    return [replace(config, precision=replace(config.precision, low_bit=name)) for name in names]


def options(config: RunConfig, traits_for: Callable[[Gpu], BackendTraits]) -> list[Option]:
    """For each GPU and format the fewest GPUs that do; the least memory in all comes first."""
    # Nobody should buy a GPU that fits only because the planner starved its steps.
    tokens = config.limits.max_num_batched_tokens or max(GPU_STEP_TOKENS, config.limits.users or 1)
    config = replace(config, limits=replace(config.limits, max_num_batched_tokens=tokens))
    # Nor one that leaves experts to the CPU, unless the buyer has named the main memory for them.
    asked, host = config.limits, config.budget
    if not host.is_host_described and asked.offload_bytes is None and asked.cpu_moe_layers is None:
        config = replace(config, limits=replace(asked, offload_bytes=0))
    host = (
        host
        if host.is_host_described
        else replace(host, available_bytes=None, local_bytes=host.available_bytes)
    )
    found = []
    for formatted in [config] if config.precision.low_bit else in_each_format(config):
        counts = (count for count in _GPU_COUNTS if count <= config.model.fewest_heads)
        splits = (
            [config.limits.parallel]
            if config.limits.parallel.ranks > 1
            else [ParallelConfig(count) for count in counts]
        )
        for name, gpu in ((name, gpu) for name, gpu in catalogue().items() if not gpu.integrated):
            on_gpu = replace(
                formatted,
                traits=traits_for(gpu),
                budget=replace(host, gpu=gpu, gpus=()),
            )
            plans = [
                smallest_plan(replace(on_gpu, limits=replace(config.limits, parallel=parallel)))
                for parallel in splits
            ]
            if (at := bisect_left(plans, True, key=lambda plan: plan.fits)) < len(plans):
                found.append((splits[at].ranks * gpu.memory_bytes, Option(name, plans[at])))
    return [
        option for _, option in sorted(found, key=lambda pair: (pair[0], -pair[1].plan.precision.layers.bits))
    ]


def preference(option: Option) -> tuple[bool, bool, int]:
    """Arc cards while a desktop has slots for them; then no offloading; then the fewest cards."""
    parallel = option.plan.limits.parallel
    is_arc_desktop = option.device.startswith("arc-") and parallel.ranks <= _MOST_DESKTOP_GPUS
    return not is_arc_desktop, bool(parallel.offload), parallel.ranks


def recommended(found: Sequence[Option]) -> Option:
    return min(found, key=preference)


def in_best_format(config: RunConfig) -> Plan | None:
    """With 8 bits where they cost no offloading, else with 4. None if neither leaves a useful context."""
    names = [config.precision.low_bit] if config.precision.low_bit else [SYM_INT8.name, ROT4.name]
    for name in names:
        formatted = with_stages(replace(config, precision=replace(config.precision, low_bit=name)))
        useful = useful_plan(formatted)
        if useful.fits and (name == names[-1] or not useful.limits.parallel.offload):
            return plan(formatted)
    return None


def frontier(config: RunConfig) -> Iterator[tuple[int, int]]:
    """(context, the most users who can each fill it), for contexts that double up to the model's."""
    longest = config.model.context_length
    for context in (*(1 << bit for bit in range(9, 31) if 1 << bit < longest), longest):
        asked = replace(config.limits, max_model_len=context, max_num_seqs=None, kv_blocks=None)

        def holds(users: int, asked: RequestedLimits = asked) -> bool:
            return smallest_plan(replace(config, limits=replace(asked, users=users))).fits

        yield context, largest(0, _MOST_USERS, holds)
