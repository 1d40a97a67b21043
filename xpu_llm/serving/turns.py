"""A semaphore with weights, at which a crowd that came first does not hold up a newcomer."""

import asyncio
from collections import defaultdict, deque


class Turns:
    """The lowest rank goes first. Within a rank, the oldest and the newest waiter take turns."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._waiters: defaultdict[int, deque[tuple[int, asyncio.Future[None]]]] = defaultdict(deque)
        self._end = 0  # of a rank's queue, where the next is taken

    @property
    def is_contended(self) -> bool:
        return any(self._waiters.values())

    async def acquire(self, amount: int, rank: int = 0) -> None:
        if amount <= self._free and not self.is_contended:
            self._free -= amount
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters[rank].append((amount, turn))
        self.release(0)
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if not turn.done():
                self._waiters[rank].remove((amount, turn))
            self.release(amount if turn.done() else 0)
            raise

    def release(self, amount: int) -> None:
        self._free += amount
        for _, queue in sorted(self._waiters.items()):
            while queue:
                wanted, turn = queue[self._end]
                if wanted > self._free:
                    return
                del queue[self._end]
                self._free -= wanted
                self._end = -1 - self._end
                turn.set_result(None)
