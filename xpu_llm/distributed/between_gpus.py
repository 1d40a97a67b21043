"""The GPUs' own collectives, if they prove right. Desktop boards often lack the transfers that they need."""

import logging
import os
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from xpu_llm.backends.faults import is_device_lost, is_link_lost
from xpu_llm.backends.selfcheck.autotune_cache import AutotuneCache
from xpu_llm.base.run import ParallelConfig
from xpu_llm.distributed.transport import LONGEST_WAIT, Transport
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.platforms.torch_build import installed_versions, nvidia_driver_version

# oneCCL is reported to hang Arc GPUs and to lose them (uxlfoundation/oneCCL#215, #217).
_DEFAULTS = {"cuda": "nccl", "xpu": "gloo"}
_PERIOD = 7  # small, so that sums are exact in 16 bits; and prime, so that a shifted block shows

_log = logging.getLogger(__name__)


class BetweenGpus(Transport):
    def __init__(self, name: str, store: Store, parallel: ParallelConfig, rank: int) -> None:
        self.name = name
        if name != "nccl":  # oneCCL 2022's own choice hangs on PCIe GPUs (uxlfoundation/oneCCL#215)
            os.environ.setdefault("CCL_ALLREDUCE", "ring")
        if name == "ccl":
            import_module("oneccl_bindings_for_pytorch")  # registers itself
        own_store = PrefixStore(name, store)
        dist.init_process_group(
            name, store=own_store, rank=rank, world_size=parallel.ranks, timeout=LONGEST_WAIT
        )
        stages = [
            dist.new_group(list(parallel.ranks_of(stage)), LONGEST_WAIT) for stage in range(parallel.pipeline)
        ]
        self._stage = stages[rank // parallel.tensor]

    def sum(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self._stage)

    def send(self, values: Tensor, rank: int) -> None:
        dist.send(values, rank)

    def receive(self, values: Tensor, rank: int) -> None:
        dist.recv(values, rank)


def wanted_library(config: WorkerConfig) -> str | None:
    """None: through the host. The libraries carry only tensors on a GPU of torch's own."""
    if config.gpu_use is None or config.backend == "opencl":
        return None
    name = _DEFAULTS[config.gpu_use.gpu.kind] if config.collectives == "auto" else config.collectives
    return None if name == "gloo" else name


def checked_transport(
    name: str, config: WorkerConfig, store: Store, host_group: Any, rows: Tensor
) -> Transport | None:
    """That library, if every rank has it and it carries known values in `rows` unharmed."""
    assert config.gpu_use is not None
    gpu, parallel, rank = config.gpu_use.gpu, config.limits.parallel, config.rank

    def all_pass(fault: str | None) -> bool:
        if fault is not None:
            _log.warning(
                "Warning: %s is not used, so the GPUs exchange activations through main memory. "
                "On rank %d, %s.",
                *(name, rank, fault),
            )
        host_group.allreduce([objections := torch.tensor([int(fault is not None)])]).wait()
        return not objections

    settings = sorted(item for item in os.environ.items() if item[0].startswith(("CCL_", "NCCL_")))
    software = gpu.driver, nvidia_driver_version(), installed_versions(), settings
    verdicts, fault = AutotuneCache([name, gpu.name, gpu.uuid, parallel, rank, *software]), None
    if not _is_installed(name, gpu.kind):
        fault = f"it is not installed for this torch and {gpu.kind}"
    elif name in verdicts.fatal:
        fault = f"it failed in an earlier start (delete {verdicts.path} to try it again)"
    if not all_pass(fault):
        return None
    transport = None
    with verdicts.risking(name, fatal_hangs=1):
        try:
            fault = _fault(transport := BetweenGpus(name, store, parallel, rank), parallel, rank, rows)
        except (RuntimeError, ImportError, OSError) as error:
            if is_device_lost(error) or is_link_lost(error):
                raise
            fault = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
    if fault is not None:
        verdicts.ban(name)
    if all_pass(fault):
        return transport
    if dist.is_initialized():
        dist.destroy_process_group()
    return None


def _is_installed(name: str, kind: str) -> bool:
    if (name == "nccl") != (kind == "cuda"):
        return False
    if name != "ccl":
        return dist.is_nccl_available() if name == "nccl" else dist.is_xccl_available()
    try:  # the bindings are built against one release of torch
        return version("oneccl_bind_pt").split(".")[:2] == version("torch").split(".")[:2]
    except PackageNotFoundError:
        return False


def _fault(transport: Transport, parallel: ParallelConfig, rank: int, rows: Tensor) -> str | None:
    """At a decoding step's size and at the largest, since libraries choose their algorithm by size.

    It goes on after a wrong result: the other ranks are waiting in the next transfer.
    """
    stage, faults = parallel.ranks_of(rank // parallel.tensor), []
    for values in (rows[:1], rows):
        if parallel.tensor > 1:
            _fill(values, _pattern(values, rank))
            transport.sum(values)
            faults += ["its sums are wrong"] * _differs(
                values, sum(_pattern(values, other) for other in stage)
            )
        for source, target in _routes(parallel):
            if rank == source:
                _fill(values, _pattern(values, source))
                transport.send(values, target)
            elif rank == target:
                transport.receive(values.zero_(), source)
                faults += ["it changes what it carries"] * _differs(values, _pattern(values, source))
    return next(iter(faults), None)


def _routes(parallel: ParallelConfig) -> Iterator[tuple[int, int]]:
    """From each stage to the next, and to the rank that gathers the logits."""
    yield from ((rank, rank + parallel.tensor) for rank in range(parallel.ranks - parallel.tensor))
    yield from ((rank, parallel.sampling_rank) for rank in range(parallel.sampling_rank + 1, parallel.ranks))


def _pattern(values: Tensor, rank: int) -> Tensor:
    """A few rows, to be repeated."""
    places = torch.arange(_PERIOD)[:, None] + torch.arange(values.shape[1])
    return ((places * (rank % (_PERIOD - 1) + 1) + rank) % _PERIOD - 2).to(values.dtype)


def _fill(values: Tensor, pattern: Tensor) -> None:
    for rows in values.split(_PERIOD):
        rows.copy_(pattern[: len(rows)])


def _differs(values: Tensor, pattern: Any) -> bool:
    return not all(torch.equal(rows.cpu(), pattern[: len(rows)]) for rows in values.split(_PERIOD))
