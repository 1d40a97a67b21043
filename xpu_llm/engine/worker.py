"""One rank's process: `python -m xpu_llm.engine.worker SERVER_PID SOCKET_FD HEALTH_FD`."""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from xpu_llm.backends.faults import is_device_lost, is_link_lost, is_out_of_memory
from xpu_llm.base.errors import RefusedError, UserError
from xpu_llm.base.sizes import MIB
from xpu_llm.ipc.channel import Channel
from xpu_llm.ipc.messages import (
    Abort,
    EngineOutput,
    EngineRequest,
    Failed,
    Loading,
    Ping,
    Ready,
    Stats,
    Step,
    Submit,
    ToEngine,
    Vocabulary,
    WorkerConfig,
)
from xpu_llm.ipc.worker_health import WorkerHealth

_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIAL_ID = -1
_THREAD_STACK_BYTES = 8 * MIB  # compiling a grammar recurses, and the default follows ulimit
_PEAK_SECONDS = 1  # between looks at a GPU's allocator, which take too long for each step


@contextlib.contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """Or glibc unmaps the quantizer's temporaries after each slice, and loading is mostly page faults."""
    if hasattr(_LIBC, "malloc_trim"):  # glibc
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
    yield
    _return_freed_memory()


def _return_freed_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def _serve(server: Channel, health: WorkerHealth) -> None:
    gc.disable()  # collecting again and again while torch is imported takes a sixth of that time
    # Imported here, so that a broken torch is reported like any other failure.
    from xpu_llm.distributed.rendezvous import Rendezvous
    from xpu_llm.engine.core import Engine
    from xpu_llm.engine.distributed_runner import DistributedRunner, follow
    from xpu_llm.engine.runner import Runner
    from xpu_llm.engine.speculation.draft_model import DraftModel

    gc.freeze()
    gc.enable()
    config = server.receive()
    assert isinstance(config, WorkerConfig)
    rendezvous = Rendezvous(config, health, server) if config.limits.parallel.ranks > 1 else None
    with _reusing_freed_memory():
        # First, so that a GPU's rehearsal measures the memory of both.
        small = config.draft and Runner(config.draft, health)
        runner = Runner(
            config,
            health,
            lambda share: server.send(Loading(share)),
            rendezvous.communicator if rendezvous else None,
        )
    gc.freeze()  # a full collection over torch's objects would stall a step
    if rendezvous and config.rank:
        follow(config, runner, health, rendezvous)
    distributed = DistributedRunner(config, runner, health, rendezvous) if rendezvous else None
    drafter = (
        DraftModel(config.draft, small, runner.decoder.model.vocab_size) if config.draft and small else None
    )
    engine = Engine(config, distributed or runner, drafter)
    # A backend that cannot compute must fail the start, or each request would be blamed in turn.
    trial = EngineRequest([0], 0, pooling="last") if runner.model.pools else EngineRequest([0], max_tokens=1)
    engine.submit(Submit(_TRIAL_ID, trial))
    while engine.busy:
        engine.launch()
        engine.collect()
    server.send(Ready(runner.description))
    outputs: list[EngineOutput] = []
    told, gpu_peak_bytes, next_look = Stats(), None, 0.0
    while True:
        for message in server.pending(wait=not (engine.busy or outputs or told.running or told.waiting)):
            if distributed and isinstance(message, Ping) and not engine.has_work:
                distributed.call_the_roll()
            health.progress.value += not engine.has_work  # with work to do, only that work counts
            if isinstance(message, Submit):
                engine.submit(message)
            elif isinstance(message, Abort):
                engine.abort(message.request_id)
            elif isinstance(message, Vocabulary):
                engine.grammars.learn(message)
                _return_freed_memory()
        engine.launch()
        if (now := time.monotonic()) >= next_look:
            gpu_peak_bytes, next_look = runner.backend.peak_bytes(), now + _PEAK_SECONDS
        if (stats := engine.stats(gpu_peak_bytes)) != told or outputs:
            server.send(Step(outputs, told := stats))
        outputs = engine.collect()


def _failure(error: Exception) -> Failed:
    if isinstance(error, UserError):
        return Failed(str(error), error.exit_status)
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if is_out_of_memory(error):
        advice = "Free some, or lower --memory-limit, or on a GPU --gpu-memory-utilization."
        return Failed(f"The engine ran out of memory ({text}). {advice}", RefusedError.exit_status)
    if is_device_lost(error):
        return Failed(f"The device was lost ({text}).", UserError.exit_status)
    if is_link_lost(error):
        return Failed(f"The link to another rank broke ({text}).", UserError.exit_status, is_consequence=True)
    traceback.print_exception(error)
    return Failed(f"The engine failed with {text}", UserError.exit_status)


def main() -> None:
    server_pid, socket_fd, health_fd = map(int, sys.argv[1:])
    # The server decides when to stop, also when a terminal or a service manager signals the group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != server_pid:  # it ended before that call
        return
    # When memory runs out, the system must kill this process and not the one that holds the streams.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # By default torch's threads spin for milliseconds, which on a busy machine makes a restart far slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    threading.stack_size(_THREAD_STACK_BYTES)
    channel = Channel(socket.socket(fileno=socket_fd), ToEngine)
    try:
        _serve(channel, WorkerHealth(health_fd))
    except Exception as error:
        with contextlib.suppress(ConnectionError):  # the server has gone
            channel.send(_failure(error))
        os._exit(0)  # the collectives' threads may be waiting still


if __name__ == "__main__":
    main()
