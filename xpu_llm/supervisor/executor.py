"""Where ranks run. The server has the same handle for a child as for a rank on another machine."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from xpu_llm.ipc.messages import WorkerConfig


@dataclass(frozen=True)
class Status:
    """What can be learnt of a rank's process without its help."""

    progress: int = 0
    newest_request: int = 0
    is_waiting: bool = False  # for other ranks
    checks_collectives: bool = False
    is_compiling: bool = False
    risk: bytes = b""  # what it is trying, if it could do without
    is_stopped: bool = False  # by a signal
    exit_status: int | None = None
    was_out_of_memory: bool = False  # the kernel has killed something in the last seconds
    is_unreachable: bool = False  # then the rest is the last that was heard


class Rank(ABC):
    """Messages cross as frames."""

    where = ""  # for messages, if it is on another machine

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    def send(self, frame: bytes) -> None: ...

    @property
    @abstractmethod
    def has_unsent(self) -> bool: ...

    @abstractmethod
    async def receive(self) -> bytes:
        """A frame's body. Raises ConnectionError once there can be no more."""

    @abstractmethod
    async def status(self) -> Status: ...

    @abstractmethod
    def hang_up(self) -> None:
        """On the loop that opened it."""

    @abstractmethod
    def kill(self) -> None:
        """Blocks until its memory is free. It holds nothing that needs saving."""


class Executor(ABC):
    @property
    def holds_second_tier(self) -> bool:
        """Whether that memory is taken even while no rank runs."""
        return False

    @abstractmethod
    def start(self, config: WorkerConfig) -> Rank:
        """Call it on a thread that lasts: the process may be killed when that thread ends."""

    @abstractmethod
    def close(self) -> None:
        """After the last rank is killed."""
