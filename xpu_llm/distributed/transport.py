"""What carries tensors between ranks, and the one transport that works everywhere."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store

from xpu_llm.base.run import ParallelConfig

# The server ends a collective in which no rank advances for --step-timeout. This bounds the wait for one
# that does advance, and a long prompt on a slow stage may take very long.
LONGEST_WAIT = timedelta(hours=6)


class Transport(ABC):
    """Tensors are contiguous."""

    name: str

    @abstractmethod
    def sum(self, values: Tensor) -> None:
        """In place, over the ranks of this one's stage."""

    @abstractmethod
    def send(self, values: Tensor, rank: int) -> None: ...

    @abstractmethod
    def receive(self, values: Tensor, rank: int) -> None: ...


def host_group(store: Store, rank: int, ranks: int, address: str) -> Any:
    """Gloo, listening on `address` alone. Its default would be the address of the machine's name."""
    options = ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [ProcessGroupGloo.create_device(hostname=address)]
    options._timeout, options._threads = LONGEST_WAIT, 1
    return ProcessGroupGloo(PrefixStore("host", store), rank, ranks, options)


class ThroughHost(Transport):
    """Gloo between slots in the host's memory, one for each rank of a stage."""

    name = "gloo"

    def __init__(self, group: Any, parallel: ParallelConfig, rank: int, slots: Tensor) -> None:
        self._group, self._slots, self._rank = group, slots, rank
        self._stage = parallel.ranks_of(rank // parallel.tensor)

    def sum(self, values: Tensor) -> None:
        """In rank order. Gloo's own sum has an order that depends on an element's place in the batch."""
        for piece in self._pieces(values):
            slots = dict(zip(self._stage, self._slots.view(piece.dtype)[:, : len(piece)], strict=True))
            slots[self._rank].copy_(piece)
            self._exchange(piece.nbytes)
            total, *terms = slots.values()
            for term in terms:
                total += term
            piece.copy_(total)

    def send(self, values: Tensor, rank: int) -> None:
        for piece in self._pieces(values):
            self._group.send([self._slots[0].view(piece.dtype)[: len(piece)].copy_(piece)], rank, 0).wait()

    def receive(self, values: Tensor, rank: int) -> None:
        for piece in self._pieces(values):
            self._group.recv([slot := self._slots[0].view(piece.dtype)[: len(piece)]], rank, 0).wait()
            piece.copy_(slot)

    def _exchange(self, size_bytes: int) -> None:
        """Sends the front of this rank's slot to the others of its stage, and fills theirs."""
        slots = dict(zip(self._stage, self._slots[:, :size_bytes], strict=True))
        others = [rank for rank in self._stage if rank != self._rank]
        transfers = [self._group.recv([slots[rank]], rank, 0) for rank in others]
        transfers += [self._group.send([slots[self._rank]], rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()

    def _pieces(self, values: Tensor) -> Sequence[Tensor]:
        return torch.split(values.view(-1), self._slots.shape[1] // values.itemsize)
