"""Runs workloads on several servers in turn, and sets the results side by side."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from xpu_llm.bench.endpoint import Endpoint
from xpu_llm.bench.workloads import WARM_UP, Workload


@dataclass(frozen=True)
class Result:
    """Tokens a second: medians, and the peer at the best of its settings."""

    workload: str
    ours: float
    peer: float | None
    ratio: float | None
    read_limit: float | None
    runs: dict[str, list[float]]  # by URL


def compare(
    ours: Endpoint,
    peers: Sequence[Endpoint],
    workloads: Sequence[Workload],
    runs: int,
    vocab_size: int,
    read_speed: Callable[[], float | None],
    report: Callable[[str], None],
) -> tuple[list[Result], float | None]:
    """The results, and the memory's bytes a second: a median too, since neighbours change it."""
    endpoints = [ours, *peers]
    for endpoint in endpoints:
        WARM_UP.run(endpoint, WARM_UP.prompts(vocab_size))
    rates: dict[tuple[Workload, Endpoint], list[float]] = defaultdict(list)
    read_speeds = [read_speed()]
    for run in range(runs):
        for load in dict.fromkeys(workload.load for workload in workloads):
            # In turn, so that a slow spell of the machine falls on all of them.
            for endpoint in endpoints:
                timings = load.run(endpoint, load.prompts(vocab_size))
                for workload in (workload for workload in workloads if workload.load == load):
                    rates[workload, endpoint].append(rate := workload.rate(load, timings))
                    report(f"run {run + 1}/{runs}  {workload.name:<13}{rate:8.1f} tokens/s  {endpoint.url}")
        read_speeds.append(read_speed())

    read_bytes_per_second = median(known) if (known := [speed for speed in read_speeds if speed]) else None
    weight_bytes, kv_bytes = ours.gpu.get("weight_bytes_per_token"), ours.gpu.get("kv_bytes_per_token")
    results = []
    for workload in workloads:
        our_rate = median(rates[workload, ours])
        peer_rate = max((median(rates[workload, peer]) for peer in peers), default=None)
        limit = (
            workload.read_limit(read_bytes_per_second, weight_bytes, kv_bytes)
            if read_bytes_per_second and weight_bytes and kv_bytes
            else None
        )
        by_url = {endpoint.url: rates[workload, endpoint] for endpoint in endpoints}
        ratio = our_rate / peer_rate if peer_rate else None
        results.append(Result(workload.name, our_rate, peer_rate, ratio, limit, by_url))
    return results, read_bytes_per_second
