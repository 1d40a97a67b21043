"""What the server holds for a model that embeds or scores, beyond what it holds for any model."""

from xpu_llm.base.run import Limits
from xpu_llm.base.sizes import MIB
from xpu_llm.memory.buffer import Buffer, Kind, Lifetime, Place
from xpu_llm.spec.pooling import Dense, LogitScore, PoolingSpec

MOST_INPUTS = 8192  # of one request
MORE_TEXT_BYTES = 7 * MIB  # in a body
_FLOAT_BYTES = _TOKEN_BYTES = 4
_INPUT_BYTES = 256  # its objects
# One wide character makes Python hold a text in four bytes for each: as the body, and as its strings.
_PARSING_BYTES_PER_BYTE = 8
_MOST_BATCHES_BYTES = 96 * MIB


def input_bytes(tokens: int, width: int) -> int:
    return _INPUT_BYTES + _TOKEN_BYTES * tokens + _FLOAT_BYTES * width


def batches_bytes(spec: PoolingSpec, hidden_size: int, limits: Limits) -> int:
    """The texts, tokens and results of all open requests: as much as the largest has, up to a bound."""
    largest = MOST_INPUTS * input_bytes(limits.max_model_len, spec.width(hidden_size)) + 2 * MORE_TEXT_BYTES
    return min(largest, _MOST_BATCHES_BYTES)


def pooling_reserves(spec: PoolingSpec, hidden_size: int, limits: Limits) -> list[Buffer]:
    head = sum((step.inputs + 1) * step.outputs for step in spec.steps if isinstance(step, Dense))
    head += hidden_size * sum(isinstance(step, LogitScore) for step in spec.steps)
    entries = (
        ("pooling head", _FLOAT_BYTES * head, Lifetime.RUN),
        ("bodies of batches", (1 + _PARSING_BYTES_PER_BYTE) * MORE_TEXT_BYTES, Lifetime.SERVE),
        ("open batches", batches_bytes(spec, hidden_size, limits), Lifetime.SERVE),
    )
    return [
        Buffer(name, Kind.RESERVE, (size,), lifetime=lifetime, place=Place.HOST)
        for name, size, lifetime in entries
        if size
    ]
