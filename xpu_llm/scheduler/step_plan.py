"""What one step does."""

from dataclasses import dataclass

Copies = tuple[tuple[int, int], ...]  # from which block to which


@dataclass(frozen=True)
class StateBlocks:
    """Where a row's recurrent state comes from and goes to."""

    source: int | None  # None: the state before any token
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # the state after so many tokens also goes to that block


BlockTable = tuple[int, ...]  # by position; the entries before a window mean nothing
Blocks = BlockTable | StateBlocks


@dataclass(frozen=True)
class Row:
    """One request's part in a step."""

    request_id: int
    start: int
    token_ids: tuple[int, ...]  # empty: the token that the step before chooses for this request
    blocks: tuple[Blocks, ...]  # one per cache group
    scored: range  # positions whose logits score the next prompt token
    samples: bool  # whether the last position's logits choose a new token
    is_long: bool = False  # for longrope

    @property
    def length(self) -> int:
        return len(self.token_ids) or 1

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Swaps:
    """One cache group's copies. They come before the step's rows, and `out` before `back`."""

    out: Copies = ()
    back: Copies = ()


@dataclass(frozen=True)
class StepPlan:
    rows: tuple[Row, ...]
    swaps: tuple[Swaps, ...]  # one per cache group

    @property
    def newest_request(self) -> int:
        return max(row.request_id for row in self.rows)
