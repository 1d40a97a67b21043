"""A recorded step on a GPU: as a graph if it is small, and otherwise call by call."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from xpu_llm.backends.calls import Call
from xpu_llm.backends.faults import is_device_lost, is_out_of_memory
from xpu_llm.backends.gpu.candidates import TorchCandidate
from xpu_llm.backends.gpu.memory import GpuMemory
from xpu_llm.backends.gpu.rehearsal import Rehearsal
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.backends.selfcheck.self_check import SelfCheck
from xpu_llm.backends.selfcheck.trials import PROMPTS
from xpu_llm.spec.findings import Finding

GRAPHS = "graphs"  # among the self-check's verdicts
_BUCKETS = tuple(1 << power for power in range(PROMPTS.least.bit_length()))
_CALLS_PER_EVENT = 16

_log = logging.getLogger(__name__)


class _Segment(NamedTuple):
    run: Callable[[], object]
    is_graph: bool


class Replay:
    def __init__(
        self,
        calls: Sequence[Call],
        api: Any,
        memory: GpuMemory,
        check: SelfCheck[TorchCandidate],
        verdicts: AutotuneCache,
        progress: c_int64,
    ) -> None:
        """`api` is torch.xpu or torch.cuda."""
        self._all = [(call, call.with_tensors(memory.on_gpu)) for call in calls]
        self._calls = [pair for pair in self._all if not pair[0].is_hosts]
        self._counts = {id(call.count): _view(call.count) for call, _ in self._calls}
        self._sampling = next((call for call in calls if call.op == "sample"), None)
        # A step's occasional inputs, each after what says whether a row uses it.
        self._occasional: list[tuple[memoryview, Tensor]] = []
        if self._sampling is not None:
            rows = self._sampling.operands["rows"]
            self._occasional = [
                (_view(rows.history_length), rows.history),
                *((_view(rows.bias_count), tensor) for tensor in (rows.bias_tokens, rows.bias_values)),
                (_view(rows.has_mask), rows.mask),
            ]
        self._usual = memory.usual_inputs(calls)
        self._api = api
        self._memory = memory
        self._check = check
        self._verdicts = verdicts
        self._progress = progress
        self._segments: dict[int, list[_Segment]] = {}  # by bucket

    def capture(self, graph_type: Any, pool: Any) -> None:
        """Graphs are reported to give garbage and to hang on Arc (vllm-project/vllm#48327, #54698)."""
        with self._verdicts.risking(GRAPHS, fatal_hangs=1):
            self._capture_buckets(graph_type, pool)
            # Only now: they share their temporaries, so a later capture could spoil an earlier one.
            finding = next(filter(None, map(self._wrong_replay, self._segments)), None)
        if finding is not None:
            _log.warning(
                "Warning: the graph for %d rows failed the self-check, so none is used "
                "and decoding is slower: %s.",
                *(finding.rows, finding.fault),
            )
            self._check.findings.append(finding)
            self._verdicts.ban(GRAPHS)
            self._segments.clear()

    def __call__(self) -> None:
        segments = self._segments_for_step()
        self._upload()
        if segments is None:
            self._run_eagerly()
            self._memory.download(self._api)
            self._progress.value += 1
        else:
            self._run_segments(segments)
            self._wait_for_graphs()

    def start(self) -> Callable[[], None] | None:
        """As `Backend.start`. A step that is one graph leaves the host free to send the last one's tokens."""
        segments = self._segments_for_step()
        if segments is None or len(segments) > 1:
            return None
        self._upload()
        self._run_segments(segments)
        return self._wait_for_graphs

    def _segments_for_step(self) -> list[_Segment] | None:
        if GRAPHS in self._verdicts.fatal:  # a later recording's may have failed
            return None
        return self._segments.get(1 << (max(count[0] for count in self._counts.values()) - 1).bit_length())

    def _run_segments(self, segments: Sequence[_Segment]) -> None:
        with self._verdicts.watching(GRAPHS, fatal_hangs=1):
            for segment in segments:
                segment.run()

    def _wait_for_graphs(self) -> None:
        with self._verdicts.watching(GRAPHS, fatal_hangs=1):
            self._memory.download(self._api)
        self._progress.value += 1

    def _capture_buckets(self, graph_type: Any, pool: Any) -> None:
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
                    # Compiles and loads whatever this size needs.
                    self._run_padded(self._calls, bucket, together=True)
                    self._segments[bucket] = list(self._captured(bucket, graph_type, pool))
        except RuntimeError as error:
            if is_device_lost(error):
                raise
            _log.warning("Warning: capturing a graph failed, so decoding is slower: %s", error)

    def _wrong_replay(self, bucket: int) -> Finding | None:
        """Without the collectives, since other ranks may have graphs for other buckets."""

        def run(*steps: Callable[[], object]) -> None:
            self._memory.upload()
            for step in steps:
                step()
            self._memory.download(self._api)
            self._progress.value += 1

        graphs = (segment.run for segment in self._segments[bucket] if segment.is_graph)
        eagerly = partial(self._run_padded, self._calls, bucket, together=False)
        try:
            rehearsal = Rehearsal([call for call, _ in self._calls], bucket // 2 + 1)
            fault = rehearsal.fault(partial(run, *graphs), partial(run, eagerly))
        except RuntimeError as error:
            if is_device_lost(error) or is_out_of_memory(error):
                raise
            fault = str(error).strip().partition("\n")[0]
        return None if fault is None else Finding("a whole step", bucket, GRAPHS, fault)

    def _captured(self, bucket: int, graph_type: Any, pool: Any) -> Iterator[_Segment]:
        """A graph for each run of ops. Collectives stay outside: XPU cannot capture them."""
        for is_hosts, run in groupby(self._all, key=lambda pair: pair[0].is_hosts):
            if is_hosts:
                yield from (_Segment(call.operands["action"], is_graph=False) for call, _ in run)
                continue
            with self._api.graph(graph := graph_type(), pool=pool):
                self._run_padded(list(run), bucket, together=True)
            self._progress.value += 1
            yield _Segment(graph.replay, is_graph=True)

    def _run_padded(self, calls: Sequence[tuple[Call, Call]], bucket: int, together: bool) -> None:
        """Only graphs run calls `together`, so their check against the plain calls covers that."""

        def way(pair: tuple[Call, Call]) -> tuple[int, TorchCandidate]:
            return (rows := min(bucket, pair[0].capacity)), self._check.chosen(pair[0], rows)

        try:
            for (rows, candidate), run in groupby(calls, key=way):
                self._memory.view.padded_rows, on_gpu = rows, [call for _, call in run]
                if together and candidate.run_together is not None:
                    candidate.run_together(on_gpu)
                    continue
                for call in on_gpu:
                    call.run(candidate.ops)
        finally:
            self._memory.view.padded_rows = None

    def _run_eagerly(self) -> None:
        """Progress is what the GPU has finished. Waiting for the event before last keeps its queue fed."""
        rows = {key: count[0] for key, count in self._counts.items()}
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
        rows = 0 if self._sampling is None else self._counts[id(self._sampling.count)][0]
        occasional = [tensor for signs, tensor in self._occasional if any(signs[:rows])]
        self._memory.upload_step(self._usual, occasional, rows)


def _view(on_host: Tensor) -> memoryview:
    """The GPU idles while a step's first values are read, and this takes a tenth of a tensor's time."""
    return on_host.numpy().data
