"""What a self-check found. The engine's process reports it, and `doctor` shows it."""

from dataclasses import dataclass


@dataclass
class Finding:
    call: str
    rows: int
    candidate: str
    fault: str | None = None
    seconds: float | None = None
    chosen: bool = False
    weight_bytes: int = 0  # of a product
