"""How ranks find each other, and agree on what carries their activations."""

import os
import socket
from collections.abc import Iterator, Mapping
from ipaddress import ip_address

from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore

from xpu_llm.distributed.between_gpus import checked_transport, wanted_library
from xpu_llm.distributed.communicator import Communicator
from xpu_llm.distributed.direct import Direct, connect_stage, listen, without_delay
from xpu_llm.distributed.transport import LONGEST_WAIT, ThroughHost, Transport, host_group
from xpu_llm.ipc.channel import Channel
from xpu_llm.ipc.messages import Listening, WorkerConfig
from xpu_llm.ipc.worker_health import WorkerHealth

_LEADER_PORT = "leader port"


class Rendezvous:
    """Rank 0 listens on a free port, and the server tells the others which."""

    def __init__(self, config: WorkerConfig, health: WorkerHealth, server: Channel) -> None:
        self._config, self._health, ranks = config, health, config.limits.parallel.ranks
        if ip_address(config.address).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        with health.waiting():
            if config.rank == 0:
                for_store, self._listener = (listen(config.address, ranks) for _ in range(2))
                self._leader = Listening(config.address, for_store.getsockname()[1])
                self._store = self._open_store(is_master=True, master_listen_fd=for_store.detach())
                self._store.set(_LEADER_PORT, str(self._listener.getsockname()[1]))
                server.send(self._leader)
            else:
                leader = server.receive()
                assert isinstance(leader, Listening)
                self._leader = leader
                self._store = self._open_store()
            self._group = host_group(self._store, config.rank, ranks, config.address)

    def communicator(self, tensors: Mapping[str, Tensor]) -> Communicator:
        config, parallel = self._config, self._config.limits.parallel
        transport = self._between_gpus(tensors["step.hidden"])
        if config.gpu_use is None and parallel.tensor > 1:
            with self._health.waiting():
                peers = connect_stage(self._store, parallel, config.rank, config.address)
            transport = Direct(self._group, parallel, config.rank, tensors["exchange"], peers)
        elif transport is None:
            transport = ThroughHost(self._group, parallel, config.rank, tensors["exchange"])
        return Communicator(transport, parallel, config.rank, self._health.waiting)

    def followers(self) -> Iterator[socket.socket]:
        """For rank 0. They come in any order."""
        with self._listener:
            for _ in range(self._config.limits.parallel.ranks - 1):
                yield without_delay(self._listener.accept()[0])

    def leader(self) -> socket.socket:
        port = int(self._store.get(_LEADER_PORT))
        return without_delay(socket.create_connection((self._leader.address, port)))

    def _between_gpus(self, rows: Tensor) -> Transport | None:
        config = self._config
        if (name := wanted_library(config)) is None:
            return None
        self._health.checks_collectives.value = True  # it stays so if the library hangs or crashes
        with self._health.waiting():
            transport = checked_transport(name, config, self._store, self._group, rows)
        self._health.checks_collectives.value = False
        return transport

    def _open_store(self, is_master: bool = False, master_listen_fd: int | None = None) -> Store:
        """Given no socket, the store would listen on every address of the machine."""
        return TCPStore(
            self._leader.address,
            self._leader.port,
            is_master=is_master,
            timeout=LONGEST_WAIT,
            wait_for_workers=False,
            master_listen_fd=master_listen_fd,
        )
