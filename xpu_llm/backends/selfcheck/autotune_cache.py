"""The self-check's verdicts for one GPU, driver and software. The file is a cache: it may go at any time."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_VERSION = 1


class AutotuneCache:
    def __init__(self, identity: Sequence[object]) -> None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "xpu-llm"
        digest = hashlib.sha256(repr([_VERSION, *identity]).encode()).hexdigest()[:16]
        self.path = folder / f"kernels-{digest}.json"
        self.winners: dict[str, str] = {}
        self.fatal: set[str] = set()  # trials during which the process ended
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self.path.read_text())
            self.winners, self.fatal = dict(stored["winners"]), set(stored["fatal"])

    def forget(self) -> None:
        self.winners, self.fatal = {}, set()

    @contextlib.contextmanager
    def risking(self, trial: str) -> Iterator[None]:
        """A compiler that crashes or a kernel that loses the GPU leaves this mark for the next start."""
        self.fatal.add(trial)
        self.save()
        yield
        self.fatal.remove(trial)
        self.save()

    def save(self) -> None:
        with contextlib.suppress(OSError):  # a read-only home costs only the time to check again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps({"winners": self.winners, "fatal": sorted(self.fatal)}, indent=1))
            partial.replace(self.path)
