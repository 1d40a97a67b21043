"""How one request is sampled. A field here makes a request's field, a row of a buffer and a C member."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple


class SamplingField(NamedTuple):
    default: float  # of a request; its type is the field's
    low: float
    high: float
    tried: float  # by the self-check

    @property
    def dtype(self) -> str:
        return "int32" if isinstance(self.default, int) else "float32"


def _field(default: float, low: float, high: float, tried: float, unset: float | None = None) -> Any:
    described = SamplingField(default, low, high, tried)
    return field(default=default if unset is None else unset, metadata={"sampling": described})


@dataclass(frozen=True)
class Sampling:
    """Its defaults choose the most likely token. Tokens that tie with the last one that a cut keeps stay."""

    temperature: float = _field(1.0, 0, 100, tried=0.8, unset=0.0)  # 0: the lowest of the most likely tokens
    top_n_sigma: float = _field(0.0, -1, 1000, tried=2)  # deviations below the best logit; 0 or less: all
    top_k: int = _field(0, -1, (1 << 31) - 1, tried=40)  # 0 or less: all
    top_p: float = _field(1.0, 0, 1, tried=0.9)
    min_p: float = _field(0.0, 0, 1, tried=0.01)
    repetition_penalty: float = _field(1.0, 0.01, 100, tried=1.3)  # on the prompt and the reply
    presence_penalty: float = _field(0.0, -2, 2, tried=2)  # these two on the reply
    frequency_penalty: float = _field(0.0, -2, 2, tried=2)
    seed: int = 0

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


SAMPLING_FIELDS: dict[str, SamplingField] = {
    f.name: f.metadata["sampling"] for f in fields(Sampling) if f.metadata
}
