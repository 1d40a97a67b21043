"""The self-check's verdicts for one GPU, driver and software. The file is a cache: it may go at any time.

A process cannot tell its own crash from a kill, or see that it hangs. So it shows its supervisor what it
is trying, and the supervisor judges. No torch.
"""

import contextlib
import ctypes
import faulthandler
import hashlib
import json
import mmap
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from xpu_llm.backends.faults import is_device_lost
from xpu_llm.base.cache_file import cache_folder

ACTIVITY_VARIABLE = "XPU_LLM_ACTIVITY_FD"
_VERSION = 2
_RISK_BYTES = 8192  # more than any path that can be opened


class Activity(ctypes.Structure):
    """What an engine is doing, in memory that it shares with its supervisor."""

    _fields_ = (("is_compiling", ctypes.c_bool), ("risk", ctypes.c_char * _RISK_BYTES))

    @classmethod
    def in_file(cls, descriptor: int) -> "Activity":
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


@cache
def _activity() -> Activity | None:
    """None without a supervisor. The variable is taken, since this process's children lack the file."""
    descriptor = os.environ.pop(ACTIVITY_VARIABLE, None)
    return None if descriptor is None else Activity.in_file(int(descriptor))


@contextlib.contextmanager
def compiling(progress: ctypes.c_int64) -> Iterator[None]:
    """Gives a compiler more time than a step has. Wait for no kernel within it."""
    activity = _activity() or Activity()
    activity.is_compiling = True
    try:
        yield
    finally:
        progress.value += 1
        activity.is_compiling = False


def record_mishap(risk: bytes, is_hang: bool) -> None:
    """For the supervisor, with the `Activity.risk` of an engine that crashed or hung."""
    fatal_hangs, trial, path = os.fsdecode(risk).split("\n", 2)
    verdicts = _Verdicts(Path(path))
    verdicts.hangs[trial] = verdicts.hangs.get(trial, 0) + is_hang
    if not is_hang or verdicts.hangs[trial] >= int(fatal_hangs):
        verdicts.ban(trial)
    else:
        verdicts.save()


class _Verdicts:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.winners: dict[str, str] = {}
        self.fatal: set[str] = set()  # trials that are not made again
        self.hangs: dict[str, int] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self.path.read_text())
            found = dict(stored["winners"]), set(stored["fatal"]), dict(stored["hangs"])
            self.winners, self.fatal, self.hangs = found

    def forget(self) -> None:
        self.winners, self.fatal, self.hangs = {}, set(), {}

    def ban(self, trial: str) -> None:
        self.fatal.add(trial)
        self.save()

    def save(self) -> None:
        with contextlib.suppress(OSError):  # a read-only home costs only the time to check again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(f".{os.getpid()}")
            stored = {"winners": self.winners, "fatal": sorted(self.fatal), "hangs": self.hangs}
            partial.write_text(json.dumps(stored, indent=1))
            partial.replace(self.path)


class AutotuneCache(_Verdicts):
    def __init__(self, identity: Sequence[object]) -> None:
        folder = cache_folder()
        digest = hashlib.sha256(repr([_VERSION, *identity]).encode()).hexdigest()[:16]
        super().__init__(folder / f"kernels-{digest}.json")
        for note in folder.glob(f"{self.path.stem}.*.trial"):
            with contextlib.suppress(OSError):
                trial, _, crash_report = note.read_text(errors="replace").partition("\n")
                note.unlink()
                if crash_report:
                    self.ban(trial)

    @contextlib.contextmanager
    def risking(self, trial: str, fatal_hangs: int = 2) -> Iterator[None]:
        """The trial becomes `fatal` if it crashes the process, loses the device, or hangs so often."""
        try:
            with self.watching(trial, fatal_hangs) if _activity() else self._noting_crashes(trial):
                yield
        except Exception as error:
            if is_device_lost(error):
                self.ban(trial)
            raise

    @contextlib.contextmanager
    def watching(self, trial: str, fatal_hangs: int) -> Iterator[None]:
        """The supervisor's part of `risking`, which is cheap enough for each step."""
        activity = _activity() or Activity()
        outer = activity.risk
        activity.risk = os.fsencode(f"{fatal_hangs}\n{trial}\n{self.path}")[:_RISK_BYTES]
        try:
            yield
        finally:
            activity.risk = outer

    @contextlib.contextmanager
    def _noting_crashes(self, trial: str) -> Iterator[None]:
        """Without a supervisor, Python's report of a fatal signal tells a crash from a kill."""
        with contextlib.ExitStack() as stack:
            if not faulthandler.is_enabled():  # or the reports are the program's own
                with contextlib.suppress(OSError):
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    path = self.path.with_suffix(f".{os.getpid()}.trial")
                    note = stack.enter_context(path.open("w"))
                    stack.callback(path.unlink, missing_ok=True)
                    print(trial, file=note, flush=True)
                    faulthandler.enable(note)
                    stack.callback(faulthandler.disable)
            yield
