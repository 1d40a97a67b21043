"""Ranks on the machines of a Ray cluster: the one that is running, or else one of our own on this machine."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import msgspec
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from xpu_llm.base.errors import InputError, UserError
from xpu_llm.checkpoint.stamps import Stamp
from xpu_llm.ipc.messages import Failed, WorkerConfig
from xpu_llm.spec.devices import RankResources, Runtime
from xpu_llm.supervisor.executor import Executor, Rank, Status
from xpu_llm.supervisor.ray_cluster import join_or_start
from xpu_llm.supervisor.ray_host import RankHost

_PLACEMENT_SECONDS = 60  # for each try at a restart too, in which a lost machine may come back
_ANSWER_SECONDS = 180  # asking torch for a GPU may take two minutes
_STATUS_SECONDS = 0.25
_UNANSWERED_STATUSES = 8  # until a rank counts as out of reach
_KILL_SECONDS = 12


class RayExecutor(Executor):
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._group: Any = None
        self._hosts: list[Any] = []
        self._resources: list[RankResources] = []
        self._stamps: dict[str, dict[str, Stamp]] = {}  # of the other machines' files, by address
        self._has_joined = not ray.is_initialized()  # or it is the connection of the program around us
        self.owns_cluster = self._has_joined and join_or_start(ranks)

    @property
    def has_gpus(self) -> bool:
        return bool(ray.cluster_resources().get("GPU"))

    def survey(self, kind: str | None, runtimes: Sequence[Runtime] = ()) -> list[RankResources]:
        """Places the ranks anew, with a GPU of that kind each, and says what each has."""
        self._release()
        bundle = {"CPU": 1.0} | ({"GPU": 1.0} if kind else {})
        # GPUs should lie close together. Ranks on processors gain only from another machine's memory.
        self._group = ray.util.placement_group([bundle] * self._ranks, "PACK" if kind else "SPREAD")
        if not self._group.wait(_PLACEMENT_SECONDS):
            free = ray.available_resources()
            offer = " and ".join(f"{free.get(name, 0):g} {name}" for name in bundle)
            raise InputError(
                f"Ray found no room for {self._ranks} ranks within {_PLACEMENT_SECONDS} seconds. "
                f"Each needs one {' and one '.join(bundle)}, and the cluster has {offer} free."
            )
        hosts: list[Any] = [
            ray.remote(RankHost)
            .options(
                num_cpus=1,
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote()
            for index in range(self._ranks)
        ]
        own = ray.get_runtime_context().get_node_id()
        resources = _answers([host.survey.remote(kind, runtimes, version("xpu-llm")) for host in hosts])
        # Neighbouring ranks exchange the most, and rank 0 talks to the server.
        order = sorted(range(self._ranks), key=lambda i: (resources[i].machine != own, resources[i].address))
        self._hosts = [hosts[index] for index in order]
        self._resources = [
            replace(resources[index], has_server=resources[index].machine == own) for index in order
        ]
        return self._resources

    def start(self, config: WorkerConfig) -> Rank:
        is_one_machine = len({resource.machine for resource in self._resources}) == 1
        resource = self._resources[config.rank]
        address = resource.address
        return _RayRank(
            self._hosts[config.rank],
            config if is_one_machine else msgspec.structs.replace(config, address=address),
            address,
            None if resource.has_server else self._stamps.setdefault(address, {}),
        )

    def close(self) -> None:
        if ray.is_initialized():
            self._release()
        if self._has_joined:
            self._has_joined = False
            ray.shutdown()

    def _release(self) -> None:
        """The group's actors go with it."""
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        self._group, self._hosts = None, []


def _answers(references: list[Any]) -> list[Any]:
    try:
        return list(ray.get(references, timeout=_ANSWER_SECONDS))
    except RayError as error:
        raise _as_ours(error) from None


def _as_ours(error: RayError) -> UserError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, UserError):
        return error.cause
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return UserError(f"A Ray worker could not take a rank: {lines[-1]}")


class _RayRank(Rank):
    def __init__(
        self, host: Any, config: WorkerConfig, address: str, stamps: dict[str, Stamp] | None
    ) -> None:
        self.where = f" on {address}"
        self._host, self._started = host, host.start.remote(msgspec.msgpack.encode(config), stamps)
        self._stamps = {} if stamps is None else stamps
        self._refusal: UserError | None = None
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._sender: asyncio.Task[None] | None = None
        self._asked: asyncio.Future[Status] | None = None
        self._status, self._unanswered = Status(), 0

    async def open(self) -> None:
        try:
            self._stamps.update(await asyncio.wait_for(self._started, _ANSWER_SECONDS))
        except RayError as error:
            self._refusal = _as_ours(error)
        except TimeoutError:
            self._refusal = UserError("Its Ray worker does not answer.")
        self._sender = asyncio.create_task(self._send_in_order())

    def send(self, frame: bytes) -> None:
        self._outbox.put_nowait(frame)

    @property
    def has_unsent(self) -> bool:
        return not self._outbox.empty()

    async def receive(self) -> bytes:
        if self._refusal is not None:
            return msgspec.msgpack.encode(Failed(str(self._refusal), self._refusal.exit_status))
        with contextlib.suppress(RayError):
            if (body := await self._host.receive.remote()) is not None:
                return bytes(body)
        raise ConnectionResetError

    async def status(self) -> Status:
        if self._refusal is not None:
            return self._status
        self._asked = self._asked or asyncio.ensure_future(self._ask())
        if (await asyncio.wait([asked := self._asked], timeout=_STATUS_SECONDS))[0]:
            self._status, self._asked, self._unanswered = asked.result(), None, 0
        elif (unanswered := self._unanswered + 1) >= _UNANSWERED_STATUSES:
            self._status = replace(self._status, is_unreachable=True)
        else:
            self._unanswered = unanswered
        return self._status

    def hang_up(self) -> None:
        for task in (self._sender, self._asked):
            if task is not None:
                task.cancel()

    def kill(self) -> None:
        if ray.is_initialized() and not self._status.is_unreachable:
            with contextlib.suppress(RayError, GetTimeoutError):
                ray.get(self._host.kill.remote(), timeout=_KILL_SECONDS)

    async def _ask(self) -> Status:
        try:
            status: Status = await self._host.status.remote()
        except RayError:
            return replace(self._status, is_unreachable=True)
        return status

    async def _send_in_order(self) -> None:
        """An asynchronous actor may run calls in any order, so there is one at a time."""
        with contextlib.suppress(RayError):  # `receive` reports it
            while True:
                frames = [await self._outbox.get()]
                frames += (self._outbox.get_nowait() for _ in range(self._outbox.qsize()))
                await self._host.send.remote(frames)
