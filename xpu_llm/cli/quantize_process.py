"""Runs the quantizer's process, which has torch, and shows its progress."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import rich.progress
from rich.console import Console

from xpu_llm.base.errors import RefusedError, UserError
from xpu_llm.base.sizes import MIB
from xpu_llm.ipc.messages import Failed
from xpu_llm.platforms.host import out_of_memory_kills
from xpu_llm.quantizer.task import FromQuantizer, Progress, Saved, Task

_ENVIRONMENT = {
    "GOMP_SPINCOUNT": "3000",  # torch's threads and the kernels' take turns, so neither may spin for long
    # Left to itself, glibc keeps freed blocks of up to 32 MiB, which no estimate could count.
    "MALLOC_MMAP_THRESHOLD_": str(4 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(16 * MIB),
}


def run_quantizer(task: Task) -> Saved | Failed:
    kills, result = out_of_memory_kills(), None
    decoder: msgspec.json.Decoder[FromQuantizer] = msgspec.json.Decoder(FromQuantizer)
    with _started() as process, _Bars() as bars:
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError), process.stdin:  # its exit status will tell why
            process.stdin.write(msgspec.json.encode(task))
        for message in map(decoder.decode, process.stdout):
            if isinstance(message, Progress):
                bars.show(message)
            else:
                result = message
        status = process.wait()
    if result is not None:
        return result
    if status == -signal.SIGKILL and out_of_memory_kills() > kills:
        return Failed("The system ran out of memory, and killed the quantizer.", RefusedError.exit_status)
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Failed(f"The quantizer ended early ({cause}).", UserError.exit_status)


@contextmanager
def _started() -> Iterator[subprocess.Popen[bytes]]:
    # It inherits the mask, so Ctrl-C reaches only this process, which then ends it in order.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "xpu_llm.quantizer.process", str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=_ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    ) as process:
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            yield process
        finally:
            process.terminate()
            process.wait()


class _Bars(rich.progress.Progress):
    """A bar per stage on a terminal, and a line per fifth in a log."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        # A layer of a large model takes minutes, so the time left is judged over many of them.
        super().__init__(
            console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=3600
        )
        self._bars: dict[str, rich.progress.TaskID] = {}
        self._line: tuple[str, int] | None = None

    def show(self, progress: Progress) -> None:
        if self.console.is_terminal:
            if progress.stage not in self._bars:
                self._bars[progress.stage] = self.add_task(progress.stage, total=1)
            self.update(self._bars[progress.stage], completed=progress.share)
        elif self._line != (line := (progress.stage, int(progress.share * 5))):
            self._line = line
            print(f"{progress.stage}: {progress.share:.0%}", file=sys.stderr, flush=True)
