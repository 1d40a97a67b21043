"""What turns a pooled hidden state into a vector or a score. It is small enough for the server process."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.float_tensors import Floats, FloatTensors
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.spec.pooling import Activation, Dense, LogitScore, Normalize, PoolingSpec

Finish = Callable[[Floats], Floats]

_LEAST_NORM = 1e-12  # as in torch
_ACTIVATIONS: dict[Activation, Finish] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.array([(1 + math.erf(value / 2**0.5)) / 2 for value in x.tolist()], np.float32),
}


def normalized(vector: Floats) -> Floats:
    return vector / np.float32(max(math.sqrt(np.square(vector).sum()), _LEAST_NORM))


def _linear(weight: Floats, bias: Floats | float, activation: Activation, vector: Floats) -> Floats:
    # Not BLAS, whose threads would take the engine's cores. One vector at a time keeps every sum's order.
    return _ACTIVATIONS[activation](np.einsum("oi,i->o", weight, vector) + bias)


class Head:
    def __init__(
        self, spec: PoolingSpec, hidden_size: int, source: ModelSource, tokenizer: Tokenizer
    ) -> None:
        @cache
        def tensors(file: str | None) -> FloatTensors:
            return FloatTensors(source, [file] if file else source.weight_names())

        self.width = spec.width(hidden_size)
        self._score_activation = spec.score_activation
        self._normalizes = spec.steps[-1:] == (Normalize(),)
        self._steps: list[Finish] = []
        for step in spec.steps[: -1 if self._normalizes else None]:
            if isinstance(step, Normalize):
                self._steps.append(normalized)
            elif source.load_format == "dummy":
                self._steps.append(_random(step, hidden_size))
            elif isinstance(step, Dense):
                self._steps.append(_dense(step, tensors(step.file)))
            else:
                self._steps.append(_logit_score(step, hidden_size, tensors(None), tokenizer))

    def finish(self, pooled: Floats, dimensions: int | None, use_activation: bool | None) -> Floats:
        """A vector is cut before it is normalized, so that it keeps the length 1."""
        for step in self._steps:
            pooled = step(pooled)
        if self._score_activation is not None:
            return pooled if use_activation is False else _ACTIVATIONS[self._score_activation](pooled)
        normalizes = self._normalizes if use_activation is None else use_activation
        return normalized(pooled[:dimensions]) if normalizes else pooled[:dimensions]


def _dense(step: Dense, tensors: FloatTensors) -> Finish:
    weight, bias = tensors.whole(f"{step.module}.weight", (step.outputs, step.inputs)), f"{step.module}.bias"
    return partial(
        _linear, weight, tensors.whole(bias, (step.outputs,)) if bias in tensors else 0.0, step.activation
    )


def _logit_score(step: LogitScore, width: int, tensors: FloatTensors, tokenizer: Tokenizer) -> Finish:
    table = "embed_tokens.weight" if step.is_tied and "lm_head.weight" not in tensors else "lm_head.weight"

    def row(token: int | str) -> Floats:
        if (id := token if isinstance(token, int) else tokenizer.backend.token_to_id(token)) is None:
            raise InputError(f"The tokenizer has no token {token!r}, by whose logit the model scores.")
        return tensors.row(table, id, width)

    weight = row(step.yes) if step.no is None else row(step.yes) - row(step.no)
    return partial(_linear, weight[None], 0.0, "identity")


def _random(step: Dense | LogitScore, hidden_size: int) -> Finish:
    layer = step if isinstance(step, Dense) else Dense("", hidden_size, 1)
    weight = np.random.default_rng(0).standard_normal((layer.outputs, layer.inputs), np.float32)
    weight /= layer.inputs**0.5
    return partial(_linear, weight, 0.0, layer.activation)
