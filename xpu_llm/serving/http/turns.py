"""A semaphore with weights, at which a crowd does not hold up another client."""

import asyncio
from collections import deque


class Turns:
    """The oldest, the newest and the smallest waiter take turns. The last may be amid a crowd."""

    def __init__(self, capacity: int, overdraft: int = 0) -> None:
        """`overdraft` is for those who cannot wait."""
        self.capacity = self._free = capacity
        self._overdraft = overdraft
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._turns = 0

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

    def take_at_once(self, amount: int) -> bool:
        if has_room := amount <= self._free + self._overdraft:
            self._free -= amount
        return has_room

    def release(self, amount: int) -> None:
        self._free += amount
        while self._waiters and (waiter := self._next())[0] <= self._free:
            self._waiters.remove(waiter)
            self._free -= waiter[0]
            self._turns += 1
            waiter[1].set_result(None)

    def _next(self) -> tuple[int, asyncio.Future[None]]:
        smallest = min(self._waiters, key=lambda waiter: waiter[0])
        return (self._waiters[0], self._waiters[-1], smallest)[self._turns % 3]


class Lease:
    """One holder's share, which may change."""

    def __init__(self, turns: Turns) -> None:
        self.turns, self.size = turns, 0

    async def wait_for(self, size: int) -> None:
        """Only while it holds nothing, or two holders could wait for each other."""
        await self.turns.acquire(size := min(size, self.turns.capacity))
        self.size += size

    def resize(self, size: int) -> bool:
        """Whether there was room."""
        if size > self.size and not self.turns.take_at_once(size - self.size):
            return False
        if size < self.size:
            self.turns.release(self.size - size)
        self.size = size
        return True

    def release(self) -> None:
        self.resize(0)
