"""The OpenCL kernels as a backend. A recording is an array of commands that one call enqueues."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64
from functools import partial
from importlib.metadata import version
from itertools import groupby

import torch
from torch import Tensor

from xpu_llm.backends.calls import Call, Recorder
from xpu_llm.backends.offloading import Action, OffloadingBackend
from xpu_llm.backends.opencl.block_copies import StagedBlocks
from xpu_llm.backends.opencl.candidates import FUSED, LAST_RESORT, OpenClCandidate, candidates, variants_of
from xpu_llm.backends.opencl.chain_trial import ChainTrial
from xpu_llm.backends.opencl.commands import Commands, Kind, When
from xpu_llm.backends.opencl.device import open_device
from xpu_llm.backends.opencl.lowering.calls import lower
from xpu_llm.backends.opencl.lowering.fusion import Chain, chained, lower_chain
from xpu_llm.backends.opencl.lowering.launch import Launch, Scaled
from xpu_llm.backends.opencl.lowering.repack import repack
from xpu_llm.backends.opencl.lowering.step import Step
from xpu_llm.backends.opencl.memory import OpenClMemory
from xpu_llm.backends.opencl.packing import PanelLayout
from xpu_llm.backends.opencl.programs import Programs
from xpu_llm.backends.opencl.tensor import DeviceTensor
from xpu_llm.backends.opencl.traits import OPENCL
from xpu_llm.backends.ops import Matrix
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.backends.selfcheck.self_check import SelfCheck
from xpu_llm.backends.selfcheck.trials import SIZES, Size, Trial, distinct_trials, sizes_within
from xpu_llm.memory.buffer import Buffer
from xpu_llm.spec.devices import GpuUse

_ALWAYS = torch.ones(1, dtype=torch.int32)  # as a count


class OpenClBackend(Recorder, PanelLayout, OffloadingBackend):
    """Ops run only from recordings. Recording overwrites activations and the cache: it checks them there."""

    traits = OPENCL

    def __init__(self, threads: int, progress: c_int64, use: GpuUse) -> None:
        super().__init__(lambda call: self._recorded.append(call))
        self.progress = progress
        self._device = open_device(use.gpu)
        variants = variants_of(self._device.device)
        names = [variant.name for variant in variants]
        self.description = f"{use.gpu.name} through OpenCL ({', '.join(names) or 'plain'})"
        # Ranks check their kernels at the same time, so each has a file of its own.
        cache = AutotuneCache(["OpenCL", use.gpu.name, use.gpu.driver, names, version("xpu-llm"), use.rank])
        self.self_check = SelfCheck(
            list(candidates(variants)), LAST_RESORT, self._run_alone, cache, use.thorough
        )
        self._programs = Programs(self._device, cache.path.with_name("opencl"), progress)
        self._memory = OpenClMemory(self._device, progress)
        self._recorded: list[Call] = []
        self._tried_size = SIZES[0]

    def allocate(self, buffers: Sequence[Buffer]) -> dict[str, Tensor]:
        tensors = self._memory.allocate(buffers)
        if "step.projected" in tensors:  # every layer with a cache has it
            self._staged = StagedBlocks(tensors["step.projected"])
            self._most_copied_bytes = min(self._most_copied_bytes, self._staged.most_bytes)
        return tensors

    def finish_loading(self) -> None:
        torch.set_num_threads(1)  # its threads would spin against the driver's after each small copy

    def peak_bytes(self) -> int:
        return self._device.allocated_bytes

    def row_copier(self, count: Tensor, *pairs: tuple[Tensor, Tensor]) -> Action:
        commands, reads = self._commands(), isinstance(pairs[0][0], DeviceTensor)
        for device, host in (pair if reads else pair[::-1] for pair in pairs):
            commands.copy(
                Kind.READ if reads else Kind.WRITE, host, Scaled(count, host[0].nbytes), device=device
            )
        if reads:
            commands.finish()
        return commands

    def upload_aside(self, source: Tensor, target: Tensor) -> None:
        self._device.upload_aside(source, target)

    def repacker(self, *pairs: tuple[Matrix, Matrix]) -> Action:
        commands = self._commands()
        for source, target in pairs:
            commands.launch(repack(source, target), When(_ALWAYS))
        commands.finish()
        return commands

    def record(self, ops: Callable[[], None]) -> Callable[[], None]:
        self._recorded = []
        ops()
        if not (calls := self._recorded):  # copies of blocks, which the host drives
            return ops
        on_device = [call for call in calls if not call.is_hosts]
        for trial in distinct_trials(self, on_device):
            self._decide(trial)
        segments: list[Callable[[], object]] = [commands := self._commands()]
        self._memory.upload(commands, on_device)
        for is_hosts, run in groupby(calls, key=lambda call: call.is_hosts):
            if is_hosts:  # what it reads of the device, it waits for
                actions = (call.operands["action"] for call in run)
                segments += [self._device.flush, *actions, commands := self._commands()]
                continue
            for call in chained(list(run)):
                self._add(call, commands)
        self._memory.download(commands)
        return partial(_run_all, segments)

    def _copy_blocks(self, source: Tensor, read: list[int], target: Tensor, written: list[int]) -> None:
        """In the order of the device's blocks, so that neighbours go together."""
        if isinstance(source, DeviceTensor):
            own, others = zip(*sorted(zip(read, written, strict=True)), strict=True)
            target.index_copy_(2, torch.tensor(others), self._staged.read(source, own))
        else:
            own, others = zip(*sorted(zip(written, read, strict=True)), strict=True)
            self._staged.write(target, own, source.index_select(2, torch.tensor(others)))

    def _add(self, call: Call, commands: Commands) -> None:
        """With the launches for every size. A step skips those of the others."""
        for size, rows in sizes_within(call.capacity):
            if isinstance(call, Chain):
                self._decide(ChainTrial(self, call, size))
            for launch in self._launches(self.self_check.chosen(call, size.least), call, size, rows[-1]):
                commands.launch(launch, When(call.count, rows))

    def _decide(self, trial: Trial) -> None:
        self._tried_size = trial.size
        self.self_check.decide(trial)

    def _launches(
        self, candidate: OpenClCandidate, call: Call, size: Size, most_rows: int
    ) -> Iterator[Launch]:
        def step_of(own: Call) -> Step:
            return Step(self.self_check.chosen(own, size.least).variant, size, most_rows)

        if not isinstance(call, Chain):
            return lower(call, Step(candidate.variant, size, most_rows))
        if candidate is FUSED:
            return lower_chain(call, step_of)
        return (launch for own in call.calls for launch in lower(own, step_of(own)))

    def _run_alone(self, candidate: OpenClCandidate, call: Call, repeats: int) -> None:
        before, launches, after = self._commands(), self._commands(), self._commands()
        self._memory.upload(before, call.calls if isinstance(call, Chain) else [call])
        for launch in self._launches(candidate, call, self._tried_size, int(call.count)):
            launches.launch(launch, When(call.count))
        self._memory.download(after)
        _run_all([before, *[launches] * repeats, after])

    def _commands(self) -> Commands:
        return Commands(self._device, self._programs, self._memory.on_device, self.progress)


def _run_all(segments: Sequence[Callable[[], object]]) -> None:
    for segment in segments:
        segment()
