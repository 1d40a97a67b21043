"""Figures for Prometheus. Those that vLLM has too carry its names and labels, so that its dashboards work."""

import asyncio
import os
import time
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from xpu_llm.frontend.choice import Choice, Delta
from xpu_llm.frontend.generation import Meter
from xpu_llm.frontend.pooling.batch import Watcher
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.ipc.messages import EngineOutput
from xpu_llm.platforms.host import held_bytes

_LABELS = ("model_name", "engine")
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics(Collector):
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._labels = model.names[0], "0"
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._measured_bytes = 0
        self.latest_tokens_per_second: float | None = None
        self.latest_first_token_seconds: float | None = None
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of the replies that have begun.")
        self.generation_tokens = self._counter("generation_tokens", "Generated tokens.")
        self.cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up for reuse.")
        self.cache_hits = self._counter("prefix_cache_hits", "Prompt tokens that were reused.")
        ended = Counter(
            "vllm:request_success", "Ended replies.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        self.ended = {why: ended.labels(*self._labels, why) for why in ("stop", "length", "abort", "error")}
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = [
            self._histogram(name, "From one token to the next.")
            for name in ("inter_token_latency_seconds", "time_per_output_token_seconds")  # and its older name
        ]
        self.whole = self._histogram("e2e_request_latency_seconds", "From arrival to the end.")
        self.queued = self._histogram("request_queue_time_seconds", "Waiting in the engine for a first step.")
        self.prefill = self._histogram("request_prefill_time_seconds", "From then to the first token.")
        self.decode = self._histogram("request_decode_time_seconds", "From the first token to the last.")
        self.inference = self._histogram("request_inference_time_seconds", "From the first step to the end.")
        self.per_token = self._histogram("request_time_per_output_token_seconds", "A reply's mean.")
        self.prompt_length = self._histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self.reply_length = [
            self._histogram(name, "Tokens in a reply.", _TOKENS)
            for name in ("request_generation_tokens", "request_max_num_generation_tokens")
        ]

    def meter(self, arrived: float) -> Meter:
        return _ReplyMeter(self, arrived)

    def watcher(self, arrived: float) -> Watcher:
        return _BatchMeter(self, arrived)

    def families(self, measured_bytes: int) -> Iterable[Metric]:
        self._measured_bytes = measured_bytes
        return self._registry.collect()

    def collect(self) -> Iterator[Metric]:
        model, engine, stats = self._model, self._model.engine, self._model.engine.stats
        gauge, counter, counts = GaugeMetricFamily, CounterMetricFamily, stats.counts
        for kind, name, text, value in (
            (gauge, "vllm:num_requests_running", "Replies that are being generated.", stats.running),
            (gauge, "vllm:num_requests_waiting", "Replies that wait.", stats.waiting),
            (gauge, "vllm:kv_cache_usage_perc", "The share of the cache in use, 0 to 1.", stats.cache_usage),
            (gauge, "vllm:gpu_cache_usage_perc", "Its older name.", stats.cache_usage),
            (counter, "vllm:num_preemptions", "Preemptions.", counts.preemptions),
            (counter, "vllm:spec_decode_num_drafts", "Steps of a reply that had drafts.", counts.drafts),
            (counter, "vllm:spec_decode_num_draft_tokens", "Drafted tokens.", counts.drafted_tokens),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Right drafts.", counts.accepted_tokens),
            (counter, "xpu_llm:engine_restarts", "Restarts of the engine.", engine.restarts),
        ):
            family = kind(name, text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family
        measured = {"host": self._measured_bytes, "device": stats.gpu_peak_bytes}
        for name, text, by_place in (
            ("planned", "The plan's peak: in main memory, and on the fullest GPU.", model.planned_bytes),
            ("measured", "Now in main memory; the allocator's peak on the first GPU.", measured),
        ):
            memory = gauge(f"xpu_llm:{name}_memory_bytes", text, labels=(*_LABELS, "place"))
            for place in model.planned_bytes:
                memory.add_metric((*self._labels, place), by_place[place] or 0)
            yield memory

    def describe(self) -> list[Metric]:
        return []  # or registering would collect

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(f"vllm:{name}", text, _LABELS, registry=self._registry).labels(*self._labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
        histogram = Histogram(f"vllm:{name}", text, _LABELS, registry=self._registry, buckets=buckets)
        return histogram.labels(*self._labels)


async def measured_bytes() -> int:
    """Of main memory, as the plan counts it. The kernel walks every page for this, which takes a while."""
    return await asyncio.to_thread(held_bytes, os.getpid())


async def exposition(by_model: Iterable[Metrics]) -> bytes:
    measured = await measured_bytes()
    return generate_latest(_Merged(family for own in by_model for family in own.families(measured)))


class _Merged(Collector):
    """Prometheus takes each name only once."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


class _ReplyMeter:
    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics = metrics
        self._arrived, self._submitted = arrived, time.monotonic()
        self._first: float | None = None
        self._latest = 0.0
        self._tokens = 0
        self._has_ended = False

    def advance(self, choice: Choice, delta: Delta) -> None:
        metrics, now, prompt_tokens = self._metrics, time.monotonic(), len(choice.request.prompt)
        if self._first is None:
            self._first = now
            metrics.first_token.observe(now - self._arrived)
            metrics.latest_first_token_seconds = now - self._arrived
            metrics.prompt_tokens.inc(prompt_tokens)
            metrics.cache_queries.inc(prompt_tokens)
            metrics.cache_hits.inc(choice.reused_tokens)
        else:
            for histogram in metrics.between_tokens:
                histogram.observe(now - self._latest)
        self._latest = now
        self._tokens += len(delta.generated_ids)
        metrics.generation_tokens.inc(len(delta.generated_ids))
        if now > self._first and self._tokens > 1:
            metrics.latest_tokens_per_second = (self._tokens - 1) / (now - self._first)
        if delta.finish_reason is None:
            return
        self.end(delta.finish_reason)
        scheduled = min(self._submitted + choice.queued_seconds, self._first)
        metrics.whole.observe(now - self._arrived)
        metrics.queued.observe(scheduled - self._submitted)
        metrics.prefill.observe(self._first - scheduled)
        metrics.decode.observe(now - self._first)
        metrics.inference.observe(now - scheduled)
        metrics.per_token.observe((now - self._first) / max(1, self._tokens - 1))
        metrics.prompt_length.observe(prompt_tokens)
        for histogram in metrics.reply_length:
            histogram.observe(self._tokens)

    def end(self, reason: str) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._metrics.ended[reason].inc()


class _BatchMeter:
    """Each input counts as a request."""

    def __init__(self, metrics: Metrics, arrived: float) -> None:
        self._metrics, self._arrived = metrics, arrived

    def ended(self, tokens: int, output: EngineOutput, submitted: float) -> None:
        metrics, now = self._metrics, time.monotonic()
        if output.error is not None:
            return metrics.ended["error"].inc()
        metrics.ended["stop"].inc()
        metrics.prompt_tokens.inc(tokens)
        metrics.cache_queries.inc(tokens)
        metrics.cache_hits.inc(output.reused_tokens)
        metrics.prompt_length.observe(tokens)
        scheduled = min(submitted + output.queued_seconds, now)
        metrics.whole.observe(now - self._arrived)
        metrics.queued.observe(scheduled - submitted)
        metrics.prefill.observe(now - scheduled)
        metrics.inference.observe(now - scheduled)

    def aborted(self, count: int) -> None:
        self._metrics.ended["abort"].inc(count)
