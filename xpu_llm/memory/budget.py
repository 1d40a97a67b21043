"""The memory that a run may take."""

from dataclasses import dataclass, replace

from xpu_llm.platforms.rank_resources import Seat
from xpu_llm.spec.devices import Card

DEFAULT_UTILIZATION = 0.9
_SHARE_OF_HOST = 0.9


@dataclass(frozen=True)
class Budget:
    """Without a card the run is on the CPU. For a card that is not present, the host is unknown."""

    available_bytes: int | None
    limit_bytes: int | None = None
    card: Card | None = None
    utilization: float = DEFAULT_UTILIZATION
    cards: tuple[Card, ...] = ()  # by rank; `card` is the tightest
    seats: tuple[Seat, ...] = ()  # by rank, on a cluster that was running already
    uses_ray: bool = False

    def of_rank(self, rank: int, ranks: int) -> "Budget":
        """A run with another number of ranks, as a suggestion is, gets the tightest card for each."""
        return replace(self, card=self.cards[rank]) if len(self.cards) == ranks else self

    @property
    def is_one_memory(self) -> bool:
        return self.card is None or self.card.integrated

    @property
    def allocation_cap(self) -> int | None:
        caps = (card.max_allocation_bytes for card in (self.card, *self.cards) if card)
        return min(filter(None, caps), default=None)

    @property
    def host_bytes(self) -> int | None:
        offered = None if self.available_bytes is None else int(self.available_bytes * _SHARE_OF_HOST)
        return min((size for size in (offered, self.limit_bytes) if size is not None), default=None)

    @property
    def device_bytes(self) -> int:
        bounds = [self.host_bytes] if self.is_one_memory else []
        if self.card is not None:
            bounds += [int(self.card.memory_bytes * self.utilization), self.card.free_bytes]
        return min(size for size in bounds if size is not None)
