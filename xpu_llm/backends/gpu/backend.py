"""The backend for the one GPU that this process sees."""

import logging
from collections.abc import Sequence
from ctypes import c_int64
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.cpu.packing import PanelLayout
from xpu_llm.backends.faults import is_device_lost
from xpu_llm.backends.gpu.candidates import TorchCandidate, candidates, last_resort
from xpu_llm.backends.gpu.library_ops import INT4_ZERO_POINT
from xpu_llm.backends.gpu.memory import GpuMemory
from xpu_llm.backends.gpu.replay import GRAPHS, Replay
from xpu_llm.backends.gpu.traits import GPU
from xpu_llm.backends.offloading import Action, OffloadingBackend
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.backends.selfcheck.self_check import SelfCheck
from xpu_llm.backends.selfcheck.trials import PROMPTS, distinct_trials, seconds_per_run
from xpu_llm.backends.torch_ops import slices
from xpu_llm.backends.triton import tiles
from xpu_llm.backends.triton.packing import PlaneLayout
from xpu_llm.base.errors import UserError
from xpu_llm.memory.buffer import Buffer
from xpu_llm.platforms.torch_build import installed_versions, nvidia_driver_version
from xpu_llm.spec.devices import GpuUse

_GRAPH_TYPES = {"xpu": "XPUGraph", "cuda": "CUDAGraph"}
_REPACKED_ELEMENTS = 1 << 23  # at a time; their copies stay within the ops' temporaries
_TIMED_RUNS = 8  # in one graph

_log = logging.getLogger(__name__)


def tiles_for(kind: str, properties: Any, in_graphs: bool = True) -> tiles.Tiles:
    if kind == "cuda":
        own = tiles.HOPPER if properties.major >= 9 else tiles.NVIDIA
        # Outside a graph, the launch that rounds the input takes the host longer than integers save.
        return own if in_graphs else replace(own, integers=None)
    # Sub-groups of 8 mark the generation before Xe2: the A-series, Meteor Lake and Arrow Lake.
    return tiles.INTEL_A_SERIES if 8 in properties.sub_group_sizes else tiles.INTEL_XE


def autotune_cache_for(properties: Any, rank: int = 0) -> AutotuneCache:
    """Ranks check their kernels at the same time, so each has a file of its own."""
    identity = (properties.name, getattr(properties, "driver_version", None), version("xpu-llm"))
    return AutotuneCache(
        [*identity, installed_versions(), nvidia_driver_version(), *([rank] if rank else [])]
    )


class GpuBackend(Recorder, PlaneLayout, OffloadingBackend):
    """Ops run only from recordings. Recording overwrites activations and the cache: it checks them there."""

    traits = GPU

    def __init__(self, threads: int, progress: c_int64, use: GpuUse) -> None:
        super().__init__(lambda call: self._recorded.append(call))
        self.progress = progress
        self._use = use
        self._api = getattr(torch, use.gpu.kind)
        if not self._api.is_available():
            raise UserError(f"The {use.gpu.name} is no longer there. `xpu-llm doctor` may say why.")
        self._properties = self._api.get_device_properties(0)
        self.description = str(self._properties.name)
        # An allocation beyond the GPU's memory can hang the host, so torch must refuse it first.
        # torch 2.8 cannot do that on XPU.
        if (cap := getattr(self._api, "set_per_process_memory_fraction", None)) is not None:
            cap(min(1.0, use.allowed_bytes / self._properties.total_memory))
        self._memory = GpuMemory(use.gpu.kind, progress)
        self._zero_points: Tensor | None = None
        self._recorded: list[Call] = []

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = self._memory.allocate(buffers)
        if "zero_points" in tensors:
            self._zero_points = tensors["zero_points"].fill_(INT4_ZERO_POINT)
        return tensors

    def finish_loading(self) -> None:
        self._api.synchronize()

    def peak_bytes(self) -> int:
        return int(self._api.max_memory_reserved())

    def row_copier(self, count: Tensor, *pairs: tuple[Tensor, Tensor]) -> Action:
        def copy() -> None:
            rows = int(count)
            for source, target in pairs:
                target[:rows].copy_(source[:rows])

        return copy

    def upload_aside(self, source: Tensor, target: Tensor) -> None:
        with self._api.stream(self._second_stream):
            target.copy_(source)

    def repacker(self, *pairs: tuple[Matrix, Matrix]) -> Action:
        def repack() -> None:
            for source, target in pairs:
                for rows in slices(source.rows, source.columns, _REPACKED_ELEMENTS):
                    self.pack(target, rows.start, PanelLayout().unpack(source, rows))
            self._api.synchronize()

        return repack

    def record(self, ops: Action) -> Action:
        replay = self.record_large(ops)
        if isinstance(replay, Replay) and self._graph_type is not None and GRAPHS not in self._verdicts.fatal:
            replay.capture(self._graph_type, self._graph_pool)
        return replay

    def start(self, recording: Action) -> Action | None:
        return recording.start() if isinstance(recording, Replay) else None

    def record_large(self, ops: Action) -> Action:
        self._recorded = []
        ops()
        calls = self._recorded
        if not calls:  # copies of blocks, which the host drives
            return ops
        for trial in distinct_trials(self, [call for call in calls if not call.is_hosts]):
            self.self_check.decide(trial)
        # What rejected candidates took is no part of the run's peak.
        self._api.empty_cache()
        self._api.reset_peak_memory_stats()
        return Replay(calls, self._api, self._memory, self.self_check, self._verdicts, self.progress)

    @cached_property
    def self_check(self) -> SelfCheck[TorchCandidate]:
        gpu, view = self._use.gpu, self._memory.view
        tiles = tiles_for(gpu.kind, self._properties, self._use.graphs)
        return SelfCheck(
            list(candidates(gpu.kind, tiles, view, self._zero_points, self.progress)),
            last_resort(view),
            self._run_alone,
            self._verdicts,
            self._use.thorough,
            self._seconds_in_a_graph,
        )

    @cached_property
    def _verdicts(self) -> AutotuneCache:
        return autotune_cache_for(self._properties, self._use.rank)

    @cached_property
    def _graph_type(self) -> Any:
        if not self._use.graphs:
            return None
        if GRAPHS in self._verdicts.fatal:
            _log.warning(
                "Warning: graphs were wrong, crashed or hung in an earlier start, so decoding is slower "
                "(`xpu-llm doctor` tries them again)."
            )
        return getattr(self._api, _GRAPH_TYPES[self._use.gpu.kind], None)

    @cached_property
    def _graph_pool(self) -> object:
        return self._api.graph_pool_handle()

    @cached_property
    def _second_stream(self) -> object:
        return self._api.Stream()

    def _seconds_in_a_graph(self, candidate: TorchCandidate, call: Call) -> float | None:
        """NVIDIA's GPUs finish a small op sooner than the host can launch it, but serve it from a graph."""
        is_served_so = (
            candidate.capturable and int(call.count) < PROMPTS.least and self._use.gpu.kind == "cuda"
        )
        if not is_served_so or GRAPHS in self._verdicts.fatal or self._graph_type is None:
            return None
        on_gpu, graph = call.with_tensors(self._memory.on_gpu), self._graph_type()
        try:
            with self._api.graph(graph, pool=None):
                for _ in range(_TIMED_RUNS):
                    on_gpu.run(candidate.ops)
        except RuntimeError as error:
            if is_device_lost(error):
                raise
            return None  # which the step's own capture will report

        def replay(repeats: int) -> None:
            for _ in range(repeats):
                graph.replay()
            self._api.synchronize()

        return seconds_per_run(replay) / _TIMED_RUNS

    def _run_alone(self, candidate: TorchCandidate, call: Call, repeats: int) -> None:
        on_gpu = call.with_tensors(self._memory.on_gpu)
        self._memory.upload()
        for _ in range(repeats):
            on_gpu.run(candidate.ops)
        self._memory.download(self._api)
        self.progress.value += 1
