"""The server's log on standard error. A reader that stops reading must not stop the streams."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

_MOST_LINES_HELD = 1000
_FLUSH_SECONDS = 1


class _BackgroundHandler(logging.Handler):
    """Drops lines when too many are unread. logging's own QueueListener would block the exit instead."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_LINES_HELD)
        self._writer = threading.Thread(target=self._write, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=_FLUSH_SECONDS)
            self._writer.join(_FLUSH_SECONDS)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="replace"))


@contextlib.contextmanager
def logging_to_stderr(log_requests: bool) -> Iterator[None]:
    """Requests are logged as information; everything else that is logged is a warning."""
    handler = _BackgroundHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("xpu_llm").setLevel(logging.INFO if log_requests else logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.finish()
