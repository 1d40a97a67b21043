"""A recorded step on a GPU: as a graph if it is small, and otherwise call by call."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64
from itertools import groupby
from typing import Any

from xpu_llm.backends.calls import Call
from xpu_llm.backends.faults import is_device_lost
from xpu_llm.backends.gpu.candidates import TorchCandidate
from xpu_llm.backends.gpu.memory import GpuMemory
from xpu_llm.backends.selfcheck.self_check import SelfCheck
from xpu_llm.backends.selfcheck.trials import PROMPTS

_BUCKETS = tuple(1 << power for power in range(PROMPTS.least.bit_length()))
_CALLS_PER_EVENT = 16

_log = logging.getLogger(__name__)


class Replay:
    def __init__(
        self,
        calls: Sequence[Call],
        api: Any,
        memory: GpuMemory,
        check: SelfCheck[TorchCandidate],
        progress: c_int64,
    ) -> None:
        """`api` is torch.xpu or torch.cuda."""
        self._all = [(call, call.with_tensors(memory.on_gpu)) for call in calls]
        self._calls = [pair for pair in self._all if not pair[0].is_hosts]
        self._counts = list({id(call.count): call.count for call, _ in self._calls}.values())
        self._sampling = next((call for call in calls if call.op == "sample"), None)
        self._api = api
        self._memory = memory
        self._check = check
        self._progress = progress
        self._segments: dict[int, list[Callable[[], object]]] = {}  # by bucket

    def capture(self, graph_type: Any, pool: Any) -> None:
        """The kernels read the true counts on the GPU, so a graph serves any step up to its bucket."""
        for call, _ in self._calls:  # so that nothing is computed meanwhile
            call.count.zero_()
            if "batch" in call.operands:
                call.operands["batch"].sequence_count.zero_()
        self._memory.upload()
        capacity = max(call.capacity for call, _ in self._calls)
        try:
            for bucket in (bucket for bucket in _BUCKETS if bucket < 2 * capacity):
                if all(
                    self._check.chosen(call, min(bucket, call.capacity)).capturable for call, _ in self._calls
                ):
                    self._run_padded(self._calls, bucket)  # compiles and loads whatever this size needs
                    self._segments[bucket] = list(self._captured(bucket, graph_type, pool))
        except RuntimeError as error:
            if is_device_lost(error):
                raise
            _log.warning("Warning: capturing a graph failed, so decoding is slower: %s", error)

    def __call__(self) -> None:
        rows = {id(count): int(count) for count in self._counts}
        self._upload()
        if (segments := self._segments.get(1 << (max(rows.values()) - 1).bit_length())) is not None:
            for segment in segments:
                segment()
        else:
            self._run_eagerly(rows)
        self._memory.download(self._api)
        self._progress.value += 1

    def _captured(self, bucket: int, graph_type: Any, pool: Any) -> Iterator[Callable[[], object]]:
        """A graph for each run of ops. Collectives stay outside: XPU cannot capture them."""
        for is_hosts, run in groupby(self._all, key=lambda pair: pair[0].is_hosts):
            if is_hosts:
                yield from (call.operands["action"] for call, _ in run)
                continue
            with self._api.graph(graph := graph_type(), pool=pool):
                self._run_padded(list(run), bucket)
            self._progress.value += 1
            yield graph.replay

    def _run_padded(self, calls: Sequence[tuple[Call, Call]], bucket: int) -> None:
        try:
            for call, on_gpu in calls:
                self._memory.view.padded_rows = rows = min(bucket, call.capacity)
                on_gpu.run(self._check.chosen(call, rows).ops)
        finally:
            self._memory.view.padded_rows = None

    def _run_eagerly(self, rows: dict[int, int]) -> None:
        """Progress is what the GPU has finished. Waiting for the event before last keeps its queue fed."""
        events: deque[Any] = deque()
        for index, (call, on_gpu) in enumerate(self._all, 1):
            if call.is_hosts:
                call.operands["action"]()
            elif count := rows[id(call.count)]:
                on_gpu.run(self._check.chosen(call, count).ops)
            if index % _CALLS_PER_EVENT == 0:
                events.append(self._api.Event())
                events[-1].record()
                if len(events) > 2:
                    events.popleft().synchronize()
                    self._progress.value += 1

    def _upload(self) -> None:
        if self._sampling is None:
            self._memory.upload_step((), 0)
            return
        rows, count = self._sampling.operands["rows"], int(self._sampling.count)
        uses = (
            (rows.history_length, [rows.history]),
            (rows.bias_count, [rows.bias_tokens, rows.bias_values]),
            (rows.has_mask, [rows.mask]),
        )
        used = [tensor for sign, tensors in uses if sign.numpy()[:count].any() for tensor in tensors]
        self._memory.upload_step(used, count)
