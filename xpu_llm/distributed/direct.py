"""Sums between processor ranks, over sockets that the computing thread drives itself.

Gloo hands each transfer to a thread of its own, which finds no free core among ranks that use them all.
"""

import os
import select
import socket
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch._C._distributed_c10d import Store

from xpu_llm.base.run import ParallelConfig
from xpu_llm.distributed.transport import LONGEST_WAIT, ThroughHost

# Ranks arrive close together, and waking a core that has gone to sleep takes about this long.
_POLLING_SECONDS = 300e-6


def listen(address: str, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=backlog)


def without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def connect_stage(
    store: Store, parallel: ParallelConfig, rank: int, address: str
) -> dict[int, socket.socket]:
    """To each other rank of this one's stage. The later of two calls the earlier."""
    peers: dict[int, socket.socket] = {}
    with listen(address, parallel.tensor) as listener:
        store.set(f"sums {rank}", f"{address} {listener.getsockname()[1]}")
        for other in parallel.ranks_of(rank // parallel.tensor):
            if other < rank:
                host, port = store.get(f"sums {other}").decode().split()
                peers[other] = socket.create_connection((host, int(port)))
                peers[other].sendall(rank.to_bytes(4))
            elif other > rank:
                connection, _ = listener.accept()
                peers[int.from_bytes(connection.recv(4, socket.MSG_WAITALL))] = connection
    for connection in peers.values():
        without_delay(connection).setblocking(False)
    return peers


class Direct(ThroughHost):
    name = "gloo, with sums over sockets"

    def __init__(
        self,
        group: Any,
        parallel: ParallelConfig,
        rank: int,
        slots: Tensor,
        peers: Mapping[int, socket.socket],
    ) -> None:
        super().__init__(group, parallel, rank, slots)
        self._peers = peers
        self._bytes = dict(zip(self._stage, (slot.data for slot in slots.numpy()), strict=True))

    def _exchange(self, size_bytes: int) -> None:
        unsent = dict.fromkeys(self._peers.values(), self._bytes[self._rank][:size_bytes])
        unread = {peer: self._bytes[rank][:size_bytes] for rank, peer in self._peers.items()}
        polls_until = time.monotonic() + _POLLING_SECONDS
        while True:
            has_moved = False
            for rests, move in ((unsent, socket.socket.send), (unread, socket.socket.recv_into)):
                for peer, rest in list(rests.items()):
                    try:
                        count = move(peer, rest)
                    except BlockingIOError:
                        continue
                    if not count:
                        raise ConnectionResetError("Connection closed by peer")
                    has_moved, rests[peer] = True, rest[count:]
                    if count == len(rest):
                        del rests[peer]
            if not (unsent or unread):
                return
            if has_moved:
                polls_until = time.monotonic() + _POLLING_SECONDS
            elif time.monotonic() < polls_until:
                os.sched_yield()  # to a rank that shares this core
            elif not any(select.select(unread, unsent, (), LONGEST_WAIT.total_seconds())):
                raise ConnectionAbortedError("Timed out waiting for another rank")
