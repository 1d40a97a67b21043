"""What a layer keeps of a request's past."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PagedCache:
    """Keys and values in blocks: those of every token, or those within a window."""

    blocks: int
    window: int | None = None

    @property
    def name(self) -> str:
        return f"window_{self.window}" if self.window else "full"


@dataclass(frozen=True)
class StateCache:
    """Recurrent states: a block for each running request, and others for snapshots and drafts."""

    blocks: int
    snapshots: int
    name = "state"


Cache = PagedCache | StateCache


def scale_elements(kv_dtype: str) -> int:
    """What a cached key or value takes beyond its head's size: integers have a bfloat16 scale."""
    return {"int8": 2, "int16": 1}.get(kv_dtype, 0)
