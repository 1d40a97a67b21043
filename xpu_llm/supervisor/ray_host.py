"""The Ray actor that stands for one rank. The rank is its child, so a hung rank leaves it able to report."""

import os
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
import ray

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.stamps import Stamp, stamp_of
from xpu_llm.ipc.messages import WorkerConfig
from xpu_llm.platforms.host import available_memory_bytes, usable_cores
from xpu_llm.platforms.present_gpus import isolating_environment, usable_gpus
from xpu_llm.spec.devices import RankResources, Runtime
from xpu_llm.supervisor.executor import Status
from xpu_llm.supervisor.local_executor import LocalRank


def _stamp_of_copy(path: str, original: Stamp, address: str) -> Stamp:
    if not os.path.exists(path):
        raise InputError(f"{address} lacks {path}. Every machine needs the model at the same path.")
    if not (stamp := stamp_of(path)).may_be_copy_of(original):
        raise InputError(
            f"{path} on {address} differs from the server's. Every machine needs the same model."
        )
    return stamp


class RankHost:
    def __init__(self) -> None:
        self._environment: dict[str, str] = {}

    async def survey(
        self, kind: str | None, runtimes: Sequence[Runtime], servers_version: str
    ) -> RankResources:
        """`kind` is that of the GPU which Ray has given it."""
        address, gpu = ray.util.get_node_ip_address(), None
        if (own_version := version("xpu-llm")) != servers_version:
            raise InputError(f"{address} has xpu-llm {own_version}, and this machine {servers_version}.")
        if kind is not None:
            if not (gpus := next(filter(None, (usable_gpus(kind, runtime) for runtime in runtimes)), [])):
                raise InputError(
                    f"On {address}, {runtimes[0]} sees no {kind} device. Run `xpu-llm doctor` there."
                )
            # Ray hides the other GPUs only where it has recognised their maker.
            gpu = gpus[0 if len(gpus) == 1 else int(ray.get_gpu_ids()[0])]
            self._environment = isolating_environment(gpu)
        machine = ray.get_runtime_context().get_node_id()
        return RankResources(machine, address, available_memory_bytes(), usable_cores(), gpu)

    async def start(self, encoded: bytes, earlier: dict[str, Stamp] | None) -> dict[str, Stamp]:
        """Another machine than the server's has copies, whose stamps it gets back at a restart."""
        config = msgspec.msgpack.decode(encoded, type=WorkerConfig)
        config.environment |= self._environment
        stamps: dict[str, Stamp] = {}
        for model in filter(None, (config, config.draft)):
            if earlier is not None:
                own = {
                    path: _stamp_of_copy(path, stamp, config.address) for path, stamp in model.stamps.items()
                }
                model.stamps = {path: earlier.get(path, stamp) for path, stamp in own.items()}
            stamps |= model.stamps
        self._rank = LocalRank(config)
        await self._rank.open()
        return stamps

    async def send(self, frames: Sequence[bytes]) -> None:
        self._rank.send(b"".join(frames))

    async def receive(self) -> bytes | None:
        try:
            return await self._rank.receive()
        except ConnectionError:
            return None

    async def status(self) -> Status:
        return await self._rank.status()

    async def kill(self) -> None:
        self._rank.kill()
