"""--load-in-low-bit auto: gives each matrix the bits that lose least in the memory that the context leaves.

A plan must follow from the config alone, so how much a matrix matters is told by its role and its depth.
docs/quantizing.md says how those figures were measured.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from xpu_llm.base.search import largest
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.planner import LEAN_STEP_TOKENS, useful_plan
from xpu_llm.quant.formats import AUTO, FORMATS, ChosenFormat
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import model_weights

# The squared error that each leaves, as a share of the weights' own square.
_ERRORS = {"rot3": 0.0366, "rot4": 0.0101, "rot5": 0.0028, "rot6": 0.0008, "sym_int8": 0.0001}
# A matrix's part in its layer's loss. It hardly depends on the size, so small matrices get more bits.
_ROLES = {"qkv": 1.5, "output": 0.5, "state_input": 1.5, "state_output": 0.5, "gate_up": 2.5, "down": 1.5}
_OTHER_ROLE = 0.75
_NETWORK = ("gate_up", "down")
# From the first layer to the last, between which it is interpolated. The two outermost have a factor more.
_NETWORK_BY_DEPTH = (1.6, 1.1, 0.9, 0.55, 0.55, 1.1, 1.6)
_OUTERMOST = 2.5


class _Step(NamedTuple):
    gain_per_byte: float
    weights: list[Weight]
    format: str


def with_chosen_bits(config: RunConfig) -> RunConfig:
    """With the fewest bits if even those need offloading, or do not fit."""
    if config.precision.low_bit != AUTO or not config.model.takes_low_bit:
        return config
    groups = list(_groups(config))
    steps = sorted((step for group in groups for step in _steps(config.model, group)), key=lambda s: -s[0])

    def after(count: int) -> RunConfig:
        names = {(w.layer or 0, w.name): next(iter(_ERRORS)) for group in groups for w in group}
        names |= {(w.layer or 0, w.name): step.format for step in steps[:count] for w in step.weights}
        chosen = tuple(ChosenFormat(*weight, name) for weight, name in names.items())
        return replace(config, precision=replace(config.precision, chosen=chosen))

    def fits(count: int) -> bool:
        # Bits must not take the room of a step that reads prompts quickly.
        tokens = config.limits.max_num_batched_tokens or max(LEAN_STEP_TOKENS, config.limits.users or 1)
        planned = useful_plan(
            replace(after(count), limits=replace(config.limits, max_num_batched_tokens=tokens))
        )
        is_offload_given = config.limits.cpu_moe_layers is not None or config.limits.offload_bytes is not None
        return planned.fits and (is_offload_given or not planned.limits.parallel.offload)

    return after(largest(0, len(steps), fits))


def _groups(config: RunConfig) -> Iterator[list[Weight]]:
    """Weights that have one format: a layer's experts do, since one op takes both their matrices."""
    model, experts = config.model, []
    for weight in model_weights(
        model, replace(config.precision, chosen=()).resolve(model.dtype, model.stored)
    ):
        if weight.is_rotated and weight.experts:
            experts.append(weight)
            if weight.has_own_inputs:
                yield experts
                experts = []
        elif weight.is_rotated:
            yield [weight]


def _steps(model: ModelSpec, weights: list[Weight]) -> Iterator[_Step]:
    """Each gains less for its bytes than the one before."""
    importance = sum(_importance(model, weight) for weight in weights)
    for fewer, more in pairwise(_ERRORS):
        size = sum(w.held_rows * w.columns for w in weights) * (FORMATS[more].bits - FORMATS[fewer].bits) / 8
        yield _Step(importance * (_ERRORS[fewer] - _ERRORS[more]) / size, weights, more)


def _importance(model: ModelSpec, weight: Weight) -> float:
    role, last = weight.name.removeprefix("experts_"), len(model.layers) - 1
    importance = _ROLES.get(role, _OTHER_ROLE)
    if role in _NETWORK:
        at, share = divmod((weight.layer or 0) / max(1, last) * (len(_NETWORK_BY_DEPTH) - 1), 1)
        near = _NETWORK_BY_DEPTH[int(at) :][:2]
        importance *= near[0] + share * (near[-1] - near[0])
    is_outermost = weight.layer in (0, last) if role in _NETWORK else weight.layer == 0 and "output" in role
    return importance * (_OUTERMOST if is_outermost else 1)
