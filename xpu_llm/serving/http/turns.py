"""A semaphore with weights, at which a crowd that came first does not hold up a newcomer."""

import asyncio
from collections import deque


class Turns:
    """The oldest and the newest waiter take turns."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._end = 0  # of the queue, where the next is taken

    @property
    def is_contended(self) -> bool:
        return bool(self._waiters)

    async def acquire(self, amount: int) -> None:
        if amount <= self._free and not self.is_contended:
            self._free -= amount
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiters.append((amount, turn))
        self.release(0)
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if not turn.done():
                self._waiters.remove((amount, turn))
            self.release(amount if turn.done() else 0)
            raise

    def release(self, amount: int) -> None:
        self._free += amount
        while self._waiters and self._waiters[self._end][0] <= self._free:
            wanted, turn = self._waiters[self._end]
            del self._waiters[self._end]
            self._free -= wanted
            self._end = -1 - self._end
            turn.set_result(None)
