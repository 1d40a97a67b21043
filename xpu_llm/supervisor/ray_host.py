"""The Ray actor that stands for one rank. The rank is its child, so a hung rank leaves it able to report."""

import os
from collections.abc import Sequence
from importlib.metadata import version

import msgspec
import ray

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.stamps import Stamp, stamp_of
from xpu_llm.ipc.messages import Setup
from xpu_llm.platforms.host import available_memory_bytes, usable_cores
from xpu_llm.platforms.present_gpus import isolating_environment, usable_cards
from xpu_llm.platforms.rank_resources import Seat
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

    async def survey(self, kind: str | None, servers_version: str) -> Seat:
        """`kind` is that of the card which Ray has given it."""
        address, card = ray.util.get_node_ip_address(), None
        if (own_version := version("xpu-llm")) != servers_version:
            raise InputError(f"{address} has xpu-llm {own_version}, and this machine {servers_version}.")
        if kind is not None:
            if not (cards := usable_cards(kind)):
                raise InputError(f"On {address}, torch sees no {kind} device. Run `xpu-llm doctor` there.")
            # Ray hides the other cards only where it has recognised their maker.
            card = cards[0 if len(cards) == 1 else int(ray.get_gpu_ids()[0])]
            self._environment = isolating_environment(card)
        machine = ray.get_runtime_context().get_node_id()
        return Seat(machine, address, available_memory_bytes(), usable_cores(), card)

    async def start(self, encoded: bytes, earlier: dict[str, Stamp] | None) -> dict[str, Stamp]:
        """Another machine than the server's has copies, whose stamps it gets back at a restart."""
        setup = msgspec.msgpack.decode(encoded, type=Setup)
        setup.environment |= self._environment
        stamps: dict[str, Stamp] = {}
        for model in filter(None, (setup, setup.draft)):
            if earlier is not None:
                own = {
                    path: _stamp_of_copy(path, stamp, setup.address) for path, stamp in model.stamps.items()
                }
                model.stamps = {path: earlier.get(path, stamp) for path, stamp in own.items()}
            stamps |= model.stamps
        self._rank = LocalRank(setup)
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
