"""Words for why the ranks failed, naming the one at fault."""

import signal
from collections.abc import Sequence

from xpu_llm.base.errors import RefusedError, UserError
from xpu_llm.base.sizes import MIB, format_bytes
from xpu_llm.ipc.messages import Failed, Mishap
from xpu_llm.platforms.host import available_memory_bytes
from xpu_llm.supervisor.executor import Rank, Status

_EXHAUSTED_BYTES = 32 * MIB
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)


def name_of(ranks: Sequence[Rank], index: int) -> str:
    return (
        f"rank {index}{ranks[index].where}" if len(ranks) > 1 or ranks[index].where else "the engine process"
    )


def death(name: str, status: Status) -> Failed:
    code = status.exit_status
    if status.is_unreachable:
        return _failed(f"{name} is out of reach: its machine or its Ray worker has gone.", from_outside=True)
    if code is None:
        return _failed(f"{name} closed its connection.")
    if code == -signal.SIGKILL and status.was_out_of_memory:
        return _out_of_memory(f"and killed {name}")
    if code == -signal.SIGKILL:
        return _failed(f"{name} was killed (SIGKILL).", from_outside=True)
    if code < 0:
        return _failed(f"{name} crashed: {signal.strsignal(-code)} (signal {-code}).")
    return _failed(f"{name} exited with status {code}.")


def stall(ranks: Sequence[Rank], statuses: Sequence[Status], seconds: float) -> Failed:
    silence = f"made no progress for {seconds:g} seconds"
    for index, status in enumerate(statuses):
        if status.exit_status is not None or status.is_unreachable:
            return death(name_of(ranks, index), status)
    if (available := available_memory_bytes()) < _EXHAUSTED_BYTES:
        return _out_of_memory(f"with {format_bytes(available)} left, and the engine {silence}")
    for index, status in enumerate(statuses):
        if status.is_stopped:
            return _failed(
                f"{name_of(ranks, index)} was stopped by a signal, and {silence}.", from_outside=True
            )
    where = ""
    if len(ranks) > 1:
        hung = [name_of(ranks, index) for index, status in enumerate(statuses) if not status.is_waiting]
        where = f" in {' and '.join(hung)}" if hung else " in a collective, for which every rank waits"
    return _failed(f"The engine hung{where}: it {silence} (see --step-timeout).")


def mishaps(statuses: Sequence[Status], failure: Failed, is_stall: bool) -> dict[int, Mishap]:
    """By rank. A kill, a stop or a lack of memory says nothing against what a rank was trying."""
    if failure.from_outside or failure.exit_status == RefusedError.exit_status:
        return {}
    codes = {index: status.exit_status for index, status in enumerate(statuses) if status.exit_status}
    if is_hang := is_stall and not codes:
        everyone = range(len(statuses))
        blamed = [index for index in everyone if not statuses[index].is_waiting] or list(everyone)
    else:
        blamed = [index for index, code in codes.items() if code > 0 or -code in _CRASH_SIGNALS]
    return {index: Mishap(statuses[index].risk, is_hang) for index in blamed if statuses[index].risk}


def _failed(reason: str, from_outside: bool = False) -> Failed:
    return Failed(reason[0].upper() + reason[1:], UserError.exit_status, from_outside)


def _out_of_memory(consequence: str) -> Failed:
    return Failed(f"The system ran out of memory, {consequence}.", RefusedError.exit_status)
