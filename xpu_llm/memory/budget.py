"""The memory that a run may take."""

from dataclasses import dataclass, replace

from xpu_llm.spec.devices import Gpu, RankResources

DEFAULT_UTILIZATION = 0.9
_SHARE_OF_HOST = 0.9


@dataclass(frozen=True)
class Budget:
    """Without a GPU the run is on the CPU. For a GPU that is not present, the host is unknown."""

    available_bytes: int | None
    limit_bytes: int | None = None
    gpu: Gpu | None = None
    utilization: float = DEFAULT_UTILIZATION
    gpus: tuple[Gpu, ...] = ()  # by rank; `GPU` is the tightest
    resources: tuple[RankResources, ...] = ()  # by rank, on a cluster that was running already
    uses_ray: bool = False
    is_host_described: bool = False  # by --host-memory
    local_bytes: int | None = None  # available here, which bounds offloading where the host is unknown
    are_gpus_listed: bool = False  # by name, so that a suggestion cannot add one
    # Kept for the server's other models: of main memory, and of each discrete GPU.
    taken_bytes: int = 0
    taken_gpu_bytes: int = 0

    def of_rank(self, rank: int, ranks: int) -> "Budget":
        """A run with another number of ranks, as a suggestion is, gets the tightest GPU for each."""
        return replace(self, gpu=self.gpus[rank]) if len(self.gpus) == ranks else self

    @property
    def is_one_memory(self) -> bool:
        return self.gpu is None or self.gpu.integrated

    @property
    def allocation_cap(self) -> int | None:
        caps = (gpu.max_allocation_bytes for gpu in (self.gpu, *self.gpus) if gpu)
        return min(filter(None, caps), default=None)

    @property
    def host_bytes(self) -> int | None:
        return None if (size := self._whole_host_bytes) is None else max(0, size - self.taken_bytes)

    @property
    def _whole_host_bytes(self) -> int | None:
        offered = None if self.available_bytes is None else int(self.available_bytes * _SHARE_OF_HOST)
        return min((size for size in (offered, self.limit_bytes) if size is not None), default=None)

    @property
    def device_bytes(self) -> int:
        bounds = [self._whole_host_bytes] if self.is_one_memory else []
        if self.gpu is not None:
            bounds.append(int(self.gpu.memory_bytes * self.utilization))
            # An integrated GPU's driver gives the host's MemFree, which counts the page cache as taken.
            if not self.gpu.integrated:
                bounds.append(self.gpu.free_bytes)
        taken_bytes = self.taken_bytes if self.is_one_memory else self.taken_gpu_bytes
        return max(0, min(size for size in bounds if size is not None) - taken_bytes)
