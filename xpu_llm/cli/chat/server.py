"""A chat's own server: `python -m xpu_llm.cli.chat.server CHAT_PID FLAGS`, which ends with the chat."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from xpu_llm.base.errors import UserError
from xpu_llm.cli.main import main

_PR_SET_PDEATHSIG = 1
_EXIT_SECONDS = 10
_PRIVATE = ("--host", "127.0.0.1", "--port", "0", "--disable-log-requests", "--shutdown-timeout", "0")


@contextmanager
def own_server(words: Sequence[str], api_key: str) -> Iterator[str]:
    """Yields its URL. If it does not start, this process exits as it did."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), *words, *_PRIVATE],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="replace",
        env=os.environ | {"XPU_LLM_API_KEY": api_key, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the reply, and would stop the server
    )
    try:
        yield _url_when_ready(process)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()


def _url_when_ready(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    for line in process.stdout:
        if ready := re.match(r"Ready on (\S+)", line):
            # A full pipe would block the server.
            threading.Thread(target=deque, args=(process.stdout, 0), daemon=True).start()
            return ready[1]
        if "--host" not in line:  # advice on reaching the server from elsewhere
            print(line, end="", file=sys.stderr, flush=True)
    if (status := process.wait()) > 0:
        raise SystemExit(status)  # it has said why
    raise UserError(f"The server was ended while it started ({signal.strsignal(-status or signal.SIGTERM)}).")


def _serve(chat_pid: int, words: Sequence[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != chat_pid:  # it ended before that call
        return 0
    return main(["serve", *words])


if __name__ == "__main__":
    sys.exit(_serve(int(sys.argv[1]), sys.argv[2:]))
