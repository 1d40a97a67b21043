"""A rough speed for one user, from the weights that a step reads and multiplies.

docs/planning.md sets it against the published figures that the constants come from.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xpu_llm.layers.layer import Layer
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.plan import Plan
from xpu_llm.spec.devices import Gpu
from xpu_llm.spec.shards import ShardShape
from xpu_llm.spec.weights import end_weights, layer_weights

PROMPT_TOKENS = 1024
_SHARE_OF_BANDWIDTH, _SHARE_OF_FLOPS = 0.78, 0.44
_FLOPS_PER_BYTE = 200  # of a GPU that is known by its bandwidth alone
# A GPU's small kernels, and the gaps between launches.
_DENSE_LAYER_SECONDS, _MOE_LAYER_SECONDS = 80e-6, 200e-6
_HANDOVER_SECONDS = 100e-6
_LINK_BYTES_PER_SECOND = 12e9  # eight lanes of PCIe 4
_CORE_BYTES_PER_SECOND, _CORE_FLOPS = 10e9, 0.1e12
_MAIN_MEMORY_BYTES_PER_SECOND = 50e9  # two channels


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    prompt_tokens: int
    first_token_seconds: float  # after such a prompt


class _Work(NamedTuple):
    bytes: float
    flops: float


@dataclass(frozen=True)
class _Processor:
    bytes_per_second: float
    flops: float

    def seconds(self, work: _Work) -> float:
        return max(work.bytes / self.bytes_per_second, work.flops / self.flops)


def estimate(plan: Plan) -> Speed | None:
    """At a short context, and without the collectives. None for a GPU of unknown bandwidth."""
    gpu, limits = plan.config.budget.gpu, plan.limits
    if gpu is not None and gpu.bytes_per_second is None:
        return None
    prompt = min(PROMPT_TOKENS, limits.max_model_len)
    steps, rest = divmod(prompt, limits.max_num_batched_tokens)
    first = steps * _step_seconds(plan, limits.max_num_batched_tokens)
    return Speed(1 / _step_seconds(plan, 1), prompt, first + (_step_seconds(plan, rest) if rest else 0))


def _step_seconds(plan: Plan, tokens: int) -> float:
    """Ranks work side by side; stages take turns."""
    stages: dict[int, float] = {}
    for shard in plan.tables:
        for rank in shard.ranks:
            gpu = plan.config.budget.of_rank(rank, plan.limits.parallel.ranks).gpu
            stages[shard.stage] = max(stages.get(shard.stage, 0), _rank_seconds(plan, shard, gpu, tokens))
    return sum(stages.values())


def _rank_seconds(plan: Plan, shard: ShardShape, gpu: Gpu | None, tokens: int) -> float:
    shared = _MAIN_MEMORY_BYTES_PER_SECOND / plan.limits.parallel.tensor
    cpu = _Processor(
        min(shared, plan.limits.threads * _CORE_BYTES_PER_SECOND), plan.limits.threads * _CORE_FLOPS
    )
    device = cpu
    if gpu is not None and gpu.bytes_per_second is not None:
        flops = gpu.flops or _FLOPS_PER_BYTE * gpu.bytes_per_second
        device = _Processor(
            _SHARE_OF_BANDWIDTH * gpu.efficiency * gpu.bytes_per_second,
            _SHARE_OF_FLOPS * gpu.efficiency * flops,
        )
    ends = end_weights(plan.config.model, plan.precision, shard.vocab_rows, shard.first, shard.last)
    return device.seconds(_work(list(ends), 1)) + sum(
        _layer_seconds(plan, layer, cpu if layer.is_on_cpu else device, cpu, tokens) * len(indices)
        for layer, indices in shard.layers.items()
        if not layer.is_mtp
    )


def _layer_seconds(plan: Plan, layer: Layer, device: _Processor, cpu: _Processor, tokens: int) -> float:
    weights = list(layer_weights(layer, plan.config.model.hidden_size, plan.precision))
    experts = [weight for weight in weights if weight.experts]
    seconds = device.seconds(_work([weight for weight in weights if not weight.experts], tokens))
    if device is not cpu:
        seconds += _MOE_LAYER_SECONDS if experts else _DENSE_LAYER_SECONDS
    if not layer.cpu_experts:
        return seconds + device.seconds(_work(experts, tokens))
    # As if all experts were used alike. Those on the GPU follow use, which can only help.
    share, routed = layer.cpu_experts / experts[0].experts, _work(experts, tokens)
    ways = [max(share * cpu.seconds(routed), (1 - share) * device.seconds(routed))]
    if plan.limits.parallel.offload.streams and tokens > 1:
        ways.append(max(share * routed.bytes / _LINK_BYTES_PER_SECOND, device.seconds(routed)))
    return seconds + _HANDOVER_SECONDS + min(ways)


def _work(weights: list[Weight], tokens: int) -> _Work:
    size = flops = 0.0
    for weight in weights:
        if weight.format is not None:
            copies, share_touched = weight.experts or weight.heads or 1, 1 - (1 - weight.share_read) ** tokens
            size += weight.format.matrix_bytes(weight.rows, weight.columns) * copies * share_touched
            flops += 2 * weight.rows * weight.columns * copies * weight.share_read * tokens
    return _Work(size, flops)
