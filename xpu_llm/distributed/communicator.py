"""A step's collectives. Like ops they read their row counts from buffers, but the host runs them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor

from xpu_llm.base.run import ParallelConfig
from xpu_llm.distributed.transport import Transport
from xpu_llm.layers.cuts import share


class Communicator:
    def __init__(
        self,
        transport: Transport,
        parallel: ParallelConfig,
        rank: int,
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`waiting` surrounds each transfer, so that a waiting rank is not taken for a hung one."""
        self.name = transport.name
        self._transport, self._split, self._rank, self._waiting = transport, parallel, rank, waiting

    def all_reduce(self, count: Tensor, rows: Tensor) -> None:
        with self._waiting():
            self._transport.sum(rows[: int(count)])

    def send(self, count: Tensor, rows: Tensor) -> None:
        """To the same place in the next stage."""
        with self._waiting():
            self._transport.send(rows[: int(count)], self._rank + self._split.tensor)

    def recv(self, count: Tensor, rows: Tensor) -> None:
        with self._waiting():
            self._transport.receive(rows[: int(count)], self._rank - self._split.tensor)

    def gather(self, count: Tensor, own: Tensor, logits: Tensor) -> None:
        """Each rank's logits to the one that samples. `own` ends with a spare column, and is overwritten."""
        if not (rows := int(count)):
            return
        parallel = self._split
        with self._waiting():
            if self._rank != parallel.sampling_rank:
                return self._transport.send(own[:rows], parallel.sampling_rank)
            for place in range(parallel.tensor):
                tokens = share(logits.shape[1], parallel.tensor, place)
                theirs = own.view(-1)[: rows * (len(tokens) + 1)].view(
                    rows, -1
                )  # the first place has the most
                if place:
                    self._transport.receive(theirs, self._rank + place)
                logits[:rows, tokens.start : tokens.stop] = theirs[:, :-1]
