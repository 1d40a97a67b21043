"""What one step does."""

from dataclasses import dataclass

import msgspec

Copies = tuple[tuple[int, int], ...]  # from which block to which
Saves = tuple[tuple[int, int, bytes], ...]  # likewise, each with its digest


@dataclass(frozen=True)
class StateBlocks:
    """Where a row's recurrent state comes from and goes to."""

    source: int | None  # None: the state before any token
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # the state after so many tokens also goes to that block


BlockTable = tuple[int, ...]  # by position; the entries before a window mean nothing
Blocks = BlockTable | StateBlocks


class Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One request's part in a step. Each step makes hundreds, and a dataclass takes ten times as long."""

    request_id: int
    start: int
    end: int
    token_ids: tuple[int, ...]  # empty: the token that the step before chooses for this request
    blocks: tuple[Blocks, ...]  # one per cache group
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last known token's logits choose a new token
    is_long: bool = False  # for longrope
    drafts: int = 0  # so many of the last tokens are draft tokens, whose logits each choose a token too

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Swaps:
    """One cache group's copies. They come before the step's rows, and in this order."""

    out: Copies = ()  # to the swap space
    saves: Saves = ()  # to the second tier
    back: Copies = ()
    loads: Copies = ()

    def __bool__(self) -> bool:
        return bool(self.out or self.saves or self.back or self.loads)


@dataclass(frozen=True)
class StepPlan:
    rows: tuple[Row, ...]
    swaps: tuple[Swaps, ...]  # one per cache group

    @property
    def tokens(self) -> int:
        return sum([row.end - row.start for row in self.rows])

    @property
    def newest_request(self) -> int:
        return max([row.request_id for row in self.rows])
