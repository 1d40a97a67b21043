"""Gives each matrix the bits that lose least in some memory: for `auto`, and for a calibrated model.

A plan must follow from the config alone, so how much a matrix matters is told by its role and its depth.
docs/rotated.md says how those figures were measured.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from xpu_llm.base.search import largest
from xpu_llm.layers.weight import Weight
from xpu_llm.memory.plan import RunConfig
from xpu_llm.memory.planner import LEAN_STEP_TOKENS, useful_plan
from xpu_llm.quant.formats import (
    AUTO,
    FORMATS,
    SYM_INT4,
    SYM_INT8,
    ChosenFormat,
    Precision,
    RequestedPrecision,
)
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.weights import model_weights

# The squared error that each leaves, as a share of the weights' own square.
_ERRORS = {"rot3": 0.0366, "rot4": 0.0101, "rot5": 0.0028, "rot6": 0.0008, "sym_int8": 0.0001}
# A matrix's part in its layer's loss. It hardly depends on the size, so small matrices get more bits.
_ROLES = {"qkv": 1.1, "output": 0.5, "state_input": 1.1, "state_output": 0.5, "gate_up": 2.5, "down": 1.6}
_OTHER_ROLE = 0.75
_NETWORK = ("gate_up", "down")
# From the first layer to the last, between which it is interpolated. The two outermost have a factor more.
_NETWORK_BY_DEPTH = (1.3, 1.05, 0.95, 0.6, 0.7, 1.0, 1.3)
_OUTERMOST = 1.7
_FP6_HEAD_ERROR = 0.001  # it loses as much as this error in every layer would
_RAISED_SHARE = 0.95


class _Step(NamedTuple):
    gain: float
    bytes: float
    weights: list[Weight]
    format: str


def with_chosen_bits(config: RunConfig) -> RunConfig:
    """With the fewest bits if even those need offloading, or do not fit."""
    if config.precision.low_bit != AUTO or not config.model.takes_low_bit:
        return config
    groups = list(_groups(config.model, replace(config.precision, chosen=())))
    steps = _best_first(config.model, groups)
    fewest = [_Step(0, 0, group, next(iter(_ERRORS))) for group in groups]

    def after(count: int) -> RunConfig:
        chosen = _formats_after([*fewest, *steps[:count]])
        return replace(config, precision=replace(config.precision, chosen=chosen))

    def fits(count: int) -> bool:
        # Bits must not take the room of a step that reads prompts quickly.
        tokens = config.limits.max_num_batched_tokens or max(LEAN_STEP_TOKENS, config.limits.users or 1)
        run = replace(after(count), limits=replace(config.limits, max_num_batched_tokens=tokens))
        if (vision := config.optional_vision) and vision.is_asked:
            run = run.with_images(vision.choices[0])
        planned = useful_plan(run)
        is_offload_given = config.limits.cpu_moe_layers is not None or config.limits.offload_bytes is not None
        return planned.fits and (is_offload_given or not planned.limits.parallel.offload)

    return after(largest(0, len(steps), fits))


def with_raised_bits(model: ModelSpec, asked: RequestedPrecision) -> RequestedPrecision:
    """A rotated format at 95% of the size of as many plain bits, with the rest spent where it gains most.

    The embedding and the head go down to 6 bits if their bytes gain more in the layers.
    """
    least, groups = FORMATS[asked.low_bit or ""], list(_groups(model, asked))
    steps = [step for step in _best_first(model, groups) if FORMATS[step.format].bits > least.bits]
    plain = Precision(replace(SYM_INT4, bits=least.bits), SYM_INT8, "float16", "float16")
    budget = _RAISED_SHARE * _weights_bytes(model, plain)

    def after(vocabulary: str | None, count: int) -> RequestedPrecision:
        return replace(asked, raised=_formats_after(steps[:count]), vocabulary=vocabulary)

    def gain_with(vocabulary: str | None) -> tuple[float, RequestedPrecision]:
        count = largest(
            0,
            len(steps),
            lambda n: _weights_bytes(model, after(vocabulary, n).resolve(model.dtype)) <= budget,
        )
        return sum(step.gain for step in steps[:count]), after(vocabulary, count)

    (usual_gain, usual), (narrow_gain, narrow) = map(gain_with, (None, "fp6"))
    loss = _FP6_HEAD_ERROR * sum(_importance(model, weight) for group in groups for weight in group)
    return narrow if narrow_gain - loss > usual_gain else usual


def _formats_after(steps: list[_Step]) -> tuple[ChosenFormat, ...]:
    names = {(weight.layer or 0, weight.name): step.format for step in steps for weight in step.weights}
    return tuple(ChosenFormat(*weight, name) for weight, name in names.items())


def _weights_bytes(model: ModelSpec, precision: Precision) -> int:
    return sum(
        (w.format.matrix_bytes(w.held_rows, w.columns) if w.format else 4 * w.held_rows)
        + (4 * w.column_scale_rows * w.columns if w.is_rotated else 0)
        for w in model_weights(model, precision)
    )


def _best_first(model: ModelSpec, groups: list[list[Weight]]) -> list[_Step]:
    steps = (step for group in groups for step in _steps(model, group))
    return sorted(steps, key=lambda step: -step.gain / step.bytes)


def _groups(model: ModelSpec, asked: RequestedPrecision) -> Iterator[list[Weight]]:
    """Weights that have one format: a layer's experts do, since one op takes both their matrices."""
    experts = []
    for weight in model_weights(model, asked.resolve(model.dtype, model.stored)):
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
        yield _Step(importance * (_ERRORS[fewer] - _ERRORS[more]), size, weights, more)


def _importance(model: ModelSpec, weight: Weight) -> float:
    role, last = weight.name.removeprefix("experts_"), len(model.layers) - 1
    importance = _ROLES.get(role, _OTHER_ROLE)
    if role in _NETWORK:
        at, share = divmod((weight.layer or 0) / max(1, last) * (len(_NETWORK_BY_DEPTH) - 1), 1)
        near = _NETWORK_BY_DEPTH[int(at) :][:2]
        importance *= near[0] + share * (near[-1] - near[0])
        importance *= _OUTERMOST if weight.layer in (0, last) else 1
    return importance
