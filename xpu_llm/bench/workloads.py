"""The five workloads. Each yields tokens a second."""

import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xpu_llm.bench.endpoint import Endpoint, Timing


@dataclass(frozen=True)
class Load:
    users: int
    input_tokens: int
    output_tokens: int

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """Unseeded, so that no server holds a prefix from an earlier run. Low ids are often special."""
        ids = range(vocab_size // 32, vocab_size)
        return [random.choices(ids, k=self.input_tokens) for _ in range(self.users)]

    def run(self, endpoint: Endpoint, prompts: list[list[int]]) -> list[Timing]:
        with ThreadPoolExecutor(self.users) as pool:
            return list(pool.map(lambda prompt: endpoint.complete(prompt, self.output_tokens), prompts))


def _input_rate(load: Load, timings: Sequence[Timing]) -> float:
    return load.input_tokens / (timings[0].first_token - timings[0].sent)


def _output_rate(load: Load, timings: Sequence[Timing]) -> float:
    return (load.output_tokens - 1) / (timings[0].last_token - timings[0].first_token)


def _total_rate(load: Load, timings: Sequence[Timing]) -> float:
    seconds = max(timing.last_token for timing in timings) - min(timing.sent for timing in timings)
    return load.users * load.output_tokens / seconds


@dataclass(frozen=True)
class Workload:
    name: str
    load: Load
    rate: Callable[[Load, Sequence[Timing]], float]

    def read_limit(self, bytes_per_second: float, weight_bytes: int, kv_bytes_per_token: int) -> float | None:
        """The rate if reading weights and cache were all. Only one user's output is bound by that."""
        if self.rate is not _output_rate:
            return None
        mean_context = self.load.input_tokens + self.load.output_tokens / 2
        return bytes_per_second / (weight_bytes + mean_context * kv_bytes_per_token)


WARM_UP = Load(1, 32, 8)
WORKLOADS = (
    Workload("one user", Load(1, 32, 128), _output_rate),
    Workload("prompt", Load(1, 512, 1), _input_rate),
    Workload("long prompt", Load(1, 2048, 64), _input_rate),
    Workload("long context", Load(1, 2048, 64), _output_rate),
    Workload("16 users", Load(16, 128, 128), _total_rate),
)
