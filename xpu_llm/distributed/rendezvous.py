"""How ranks find each other, and agree on what carries their activations."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from ipaddress import ip_address

from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore

from xpu_llm.distributed.between_gpus import checked_transport
from xpu_llm.distributed.communicator import Links
from xpu_llm.distributed.direct import Direct, connect_stage, listen, without_delay
from xpu_llm.distributed.transport import LONGEST_WAIT, ThroughHost, Transport, host_group
from xpu_llm.ipc.channel import Channel
from xpu_llm.ipc.messages import Listening, Setup
from xpu_llm.ipc.worker_health import Vitals

_LEADER_PORT = "leader port"

_log = logging.getLogger(__name__)


class Meeting:
    """Rank 0 listens on a free port, and the server tells the others which."""

    def __init__(self, setup: Setup, vitals: Vitals, server: Channel) -> None:
        self._setup, self._vitals, ranks = setup, vitals, setup.limits.split.ranks
        if ip_address(setup.address).is_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        with vitals.waiting():
            if setup.rank == 0:
                for_store, self._listener = (listen(setup.address, ranks) for _ in range(2))
                self._leader = Listening(setup.address, for_store.getsockname()[1])
                self._store = self._open_store(is_master=True, master_listen_fd=for_store.detach())
                self._store.set(_LEADER_PORT, str(self._listener.getsockname()[1]))
                server.send(self._leader)
            else:
                leader = server.receive()
                assert isinstance(leader, Listening)
                self._leader = leader
                self._store = self._open_store()
            self._group = host_group(self._store, setup.rank, ranks, setup.address)

    def links(self, tensors: Mapping[str, Tensor]) -> Links:
        setup, split = self._setup, self._setup.limits.split
        transport = self._between_cards(tensors["step.hidden"])
        if setup.card_use is None and split.tensor > 1:
            with self._vitals.waiting():
                peers = connect_stage(self._store, split, setup.rank, setup.address)
            transport = Direct(self._group, split, setup.rank, tensors["exchange"], peers)
        elif transport is None:
            if setup.card_use is not None and setup.rank == 0:
                _log.warning(
                    "Warning: the cards exchange activations through main memory (gloo), which is slower."
                )
            transport = ThroughHost(self._group, split, setup.rank, tensors["exchange"])
        return Links(transport, split, setup.rank, self._vitals.waiting)

    def followers(self) -> Iterator[socket.socket]:
        """For rank 0. They come in any order."""
        with self._listener:
            for _ in range(self._setup.limits.split.ranks - 1):
                yield without_delay(self._listener.accept()[0])

    def leader(self) -> socket.socket:
        port = int(self._store.get(_LEADER_PORT))
        return without_delay(socket.create_connection((self._leader.address, port)))

    def _between_cards(self, rows: Tensor) -> Transport | None:
        setup = self._setup
        if setup.card_use is None or setup.links_through_host:
            return None
        self._vitals.checks_links.value = True  # it stays so if the library hangs or crashes
        with self._vitals.waiting():
            kind, split = setup.card_use.card.kind, setup.limits.split
            transport = checked_transport(kind, self._store, self._group, split, setup.rank, rows)
        self._vitals.checks_links.value = False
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
