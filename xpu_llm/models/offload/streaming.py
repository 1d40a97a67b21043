"""Has the GPU compute offloaded experts, which pays when a step has many tokens for each.

They cross in runs, as the CPU holds them. While the GPU works on one run, the next is on its way.
"""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

from torch import Tensor

from xpu_llm.backends.offloading import Action, OffloadingBackend
from xpu_llm.backends.ops import Matrix
from xpu_llm.layers.moe import HeldExperts, MoE
from xpu_llm.models.context import ForwardContext


@dataclass(frozen=True, eq=False)
class _Run:
    uploads: list[tuple[Tensor, Tensor]]
    repack: Action
    compute: Action


class ExpertStream:
    """Creating it overwrites activations."""

    def __init__(self, context: ForwardContext, gpu: OffloadingBackend, specs: Mapping[int, MoE]) -> None:
        self._gpu, self._thread = gpu, ThreadPoolExecutor(1, "experts")
        self._actions: dict[tuple[object, ...], tuple[Action, Action]] = {}  # layers share them
        self._runs = {
            index: list(self._cut(replace(context, layer=index), spec)) for index, spec in specs.items()
        }
        self._next = dict(pairwise(run for runs in self._runs.values() for run in runs))
        self._arrivals: dict[_Run, Future[None]] = {}

    def prefetch(self, layer: int) -> None:
        self._request(self._runs[layer][0])

    def add_experts(self, layer: int, fetches_next: bool = True) -> None:
        """To the hidden states. With `fetches_next`, the next layer must follow."""
        for run in self._runs[layer]:
            self._request(run)
            self._arrivals.pop(run).result()
            run.repack()
            if run in self._next and (fetches_next or run is not self._runs[layer][-1]):
                self._request(self._next[run])
            run.compute()

    def _request(self, run: _Run) -> None:
        if run not in self._arrivals:
            self._arrivals[run] = self._thread.submit(self._upload, run.uploads)

    def _upload(self, uploads: Sequence[tuple[Tensor, Tensor]]) -> None:
        for source, target in uploads:
            self._gpu.upload_aside(source, target)

    def _cut(self, context: ForwardContext, spec: MoE) -> Iterator[_Run]:
        ((held, *matrices, biases),) = spec.slabs(context, on_cpu=True)
        arrived, packed = context.tensors["stream.arrived"], context.tensors["stream.packed"]
        # Of one expert, in each matrix.
        rows = [matrix.rows // held.held for matrix in matrices]
        cpu_bytes = [matrix.storage.nbytes // held.held for matrix in matrices]
        gpu_bytes = [
            self._gpu.traits.matrix_bytes(m.format, m.rows // held.held, m.columns) for m in matrices
        ]
        most = min(arrived.nbytes // sum(cpu_bytes), packed.nbytes // sum(gpu_bytes))

        def within(memory: Tensor, sizes: list[int], count: int) -> list[Matrix]:
            spans = pairwise(accumulate((count * size for size in sizes), initial=0))
            return [
                replace(matrix, storage=memory[start:stop], rows=count * own_rows)
                for matrix, own_rows, (start, stop) in zip(matrices, rows, spans, strict=True)
            ]

        for first in range(0, held.held, most):
            some = replace(held, first_held=held.first_held + first, held=min(most, held.held - first))
            sources, targets = within(arrived, cpu_bytes, some.held), within(packed, gpu_bytes, some.held)
            uploads = [
                (matrix.storage[first * size :][: some.held * size], source.storage)
                for matrix, size, source in zip(matrices, cpu_bytes, sources, strict=True)
            ]
            own_biases = tuple(
                bias[first * n :][: some.held * n] for bias, n in zip(biases, rows, strict=False)
            )
            if is_rotated := matrices[0].format.is_rotated:
                shared, own = (
                    context.tensor(f"experts_{name}_column_scales") for name in ("gate_up", "down")
                )
                scales = shared, own[some.first_held - spec.first_held :][: some.held]
                sources, targets = (
                    [replace(matrix, column_scales=s) for matrix, s in zip(pair, scales, strict=True)]
                    for pair in (sources, targets)
                )
            layer = context.layer if biases or is_rotated else None
            key = some, some.first_held, layer, *(m.format for m in matrices)
            if key not in self._actions:
                self._upload(uploads)  # so that the self-check has real weights
                (repack := self._gpu.repacker(*zip(sources, targets, strict=True)))()
                experts = HeldExperts(some, targets[0], targets[1], own_biases)
                ops = partial(experts.add, context, context.buffers(spec)[-1], spec.results(context))
                self._actions[key] = repack, self._gpu.record_large(ops)
            yield _Run(uploads, *self._actions[key])
