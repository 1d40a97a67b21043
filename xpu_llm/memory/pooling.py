"""What the server holds for a model that embeds or scores."""

from xpu_llm.base.run import Limits
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place
from xpu_llm.spec.pooling import Dense, LogitScore, PoolingSpec

MOST_INPUTS = 8192  # of one request
_FLOAT_BYTES = 4


def _on_host(name: str, size: int, lifetime: Lifetime) -> Buffer:
    return Buffer(name, Kind.RESERVE, (size,), lifetime=lifetime, place=Place.HOST)


def _head_floats(spec: PoolingSpec, hidden_size: int) -> int:
    dense = sum((step.inputs + 1) * step.outputs for step in spec.steps if isinstance(step, Dense))
    return dense + hidden_size * sum(isinstance(step, LogitScore) for step in spec.steps)


def pooling_reserves(spec: PoolingSpec, hidden_size: int, limits: Limits) -> list[Buffer]:
    return [
        _on_host("pooling head", _FLOAT_BYTES * _head_floats(spec, hidden_size), Lifetime.RUN),
        _on_host("unsent vectors", _FLOAT_BYTES * MOST_INPUTS * spec.width(hidden_size), Lifetime.SERVE),
    ]
