"""Where a run's ranks go, and what the machines and the GPUs there offer now."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from xpu_llm.base.errors import InputError, UserError
from xpu_llm.launch.device import described_gpus, present_gpus, runtimes_for
from xpu_llm.launch.settings.args import EngineArgs
from xpu_llm.memory.budget import DEFAULT_UTILIZATION, Budget
from xpu_llm.platforms.host import available_memory_bytes, usable_cores
from xpu_llm.platforms.present_gpus import isolating_environment, tightest, visible_gpus
from xpu_llm.platforms.torch_build import torch_build
from xpu_llm.spec.devices import GPU_KINDS, Gpu, RankResources

if TYPE_CHECKING:
    from xpu_llm.supervisor.executor import Executor

_USUAL_CORES = 8  # of a machine that is not here


class Placement:
    """On this machine, as processes of the server."""

    def __init__(self, args: EngineArgs) -> None:
        self._args = args
        self._ranks: int = args.parallel.ranks
        self._environments: dict[int, dict[str, str]] = {}

    @cached_property
    def executor(self) -> "Executor":
        from xpu_llm.supervisor.local_executor import LocalExecutor  # slow, and `plan` starts nothing

        return LocalExecutor()

    def budget(self) -> Budget:
        return self._budget(available_memory_bytes(), present_gpus(self._args, self._ranks))

    def later_budget(self, first: Budget) -> Budget:
        """While the server runs and the ranks do not."""
        gpus = []
        for rank, gpu in enumerate(first.gpus):
            seen = visible_gpus(gpu.kind, gpu.runtime or "torch", self.environment(first, rank))
            if not (seen := [other for other in seen if other.uuid == gpu.uuid or gpu.runtime != "OpenCL"]):
                raise UserError(f"The device was lost: {gpu.runtime} no longer sees the {gpu.name}.")
            gpus.append(gpu if gpu.kind == "cpu" else replace(seen[0], index=gpu.index))
        return self._budget(available_memory_bytes(), gpus)

    def threads(self, budget: Budget) -> int:
        """Of each rank. Those on one machine share its cores out."""
        sharers = Counter(resource.machine for resource in budget.resources)
        shares = [
            (self._args.threads or resource.cores) // sharers[resource.machine]
            for resource in budget.resources
        ]
        return max(1, min(shares, default=(self._args.threads or usable_cores()) // self._ranks))

    def environment(self, budget: Budget, rank: int) -> dict[str, str]:
        """It shows a rank its GPU alone. On a cluster, the rank's own machine sees to that."""
        if rank not in self._environments:
            is_own = budget.gpus and not budget.resources
            self._environments[rank] = isolating_environment(budget.gpus[rank]) if is_own else {}
        return self._environments[rank]

    def _budget(
        self, available_bytes: int | None, gpus: Sequence[Gpu], resources: Sequence[RankResources] = ()
    ) -> Budget:
        return Budget(
            available_bytes,
            self._args.memory_limit,
            tightest(gpus) if gpus else None,
            self._args.gpu_memory_utilization or DEFAULT_UTILIZATION,
            tuple(gpus),
            tuple(resources),
            self._args.wants_ray,
            are_gpus_listed=len(self._args.named_gpus) > 1,
        )


class PlannedPlacement(Placement):
    """For `plan`, whose flags may describe GPUs and a machine that are not here."""

    def budget(self) -> Budget:
        return self._described

    @cached_property
    def _described(self) -> Budget:
        """Once for all the models that are planned, since asking a driver takes seconds."""
        host_bytes = self._args.host_memory
        if gpus := described_gpus(self._args, self._ranks):
            budget = replace(self._budget(None, gpus), local_bytes=available_memory_bytes())
        else:
            budget = super().budget()
        if host_bytes is None:
            return budget
        return replace(budget, available_bytes=host_bytes, is_host_described=True, local_bytes=None)

    def threads(self, budget: Budget) -> int:
        if budget.is_host_described or budget.available_bytes is None:
            return max(1, (self._args.threads or _USUAL_CORES) // self._ranks)
        return super().threads(budget)


class RayPlacement(Placement):
    """Creating it joins a cluster, or starts one."""

    def __init__(self, args: EngineArgs) -> None:
        super().__init__(args)
        if args.named_gpus:
            raise InputError(
                f"Ray chooses the GPUs, so --device cannot name them. Use {' or '.join(GPU_KINDS)}."
            )
        try:
            from xpu_llm.supervisor.ray_executor import RayExecutor
        except ModuleNotFoundError as error:
            raise InputError(f"The Ray backend needs {error.name}: pip install 'xpu-llm[ray]'") from None
        # Before a cluster of our own takes its share, which the plan counts.
        self._available_before = available_memory_bytes()
        self.executor = self._ray = RayExecutor(self._ranks)
        weakref.finalize(self, self._ray.close)  # if the run is refused

    def budget(self) -> Budget:
        if self._ray.owns_cluster:
            self._ray.survey(None)
            return replace(super().budget(), available_bytes=self._available_before)
        kind = (self._args.device or "auto").lower()
        if kind == "auto" and self._args.backend is None and self._ray.has_gpus:
            kind = "cuda" if torch_build() == "cuda" else "xpu"
        return self._on_cluster(kind if kind in GPU_KINDS else None)

    def later_budget(self, first: Budget) -> Budget:
        if self._ray.owns_cluster:
            self._ray.survey(None)
            return super().later_budget(first)
        return self._on_cluster(first.gpu.kind if first.gpu else None)

    def _on_cluster(self, kind: str | None) -> Budget:
        resources = self._ray.survey(kind, runtimes_for(kind, self._args.backend) if kind else ())
        return self._budget(
            available_memory_bytes(), [resource.gpu for resource in resources if resource.gpu], resources
        )
