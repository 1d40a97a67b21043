"""Requests are prepared one at a time. Work that may take long asks here whether it may go on."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from xpu_llm.base.sizes import format_bytes
from xpu_llm.engine.grammar_trial import own_memory_bytes
from xpu_llm.frontend.errors import ApiError
from xpu_llm.memory.reserves import PREPARING_BYTES

_HURRIED_SHARE = 0.02  # of a template's time
_LOOK_SECONDS = 0.001
_TEMPLATE_FILE = "<template>"  # Jinja's name for the code that it compiles


class Interrupted(BaseException):
    """No `Exception`, so that neither Jinja nor a search for what a template takes swallows it."""


class _OverrunError(Interrupted):
    pass


@dataclass(frozen=True)
class Attempt:
    """A hurried one is interrupted when it proves slow, and is repeated when no quick request waits."""

    is_hurried: bool = False
    abandoned: threading.Event = field(default_factory=threading.Event)


ATTEMPT: ContextVar[Attempt] = ContextVar("attempt", default=Attempt())  # noqa: B039 (it is never set)


def go_on(slowly: bool = False) -> None:
    """Raises `Interrupted` if the client has left, or if slow work would hold up others."""
    attempt = ATTEMPT.get()
    if attempt.abandoned.is_set() or (slowly and attempt.is_hurried):
        raise Interrupted


@contextmanager
def bounded_template(seconds: float, text_bytes: int = 0) -> Iterator[None]:
    """A template is a program and may loop. Jinja has no limit, but Python reports each line that it runs."""
    began, next_look = time.thread_time(), time.monotonic() + _LOOK_SECONDS
    allowed_bytes = PREPARING_BYTES // 2 + text_bytes
    most_bytes = own_memory_bytes() + allowed_bytes

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal next_look
        if time.monotonic() >= next_look:
            spent = time.thread_time() - began
            go_on(slowly=spent > _HURRIED_SHARE * seconds)
            if spent > seconds:
                raise _OverrunError(f"{seconds:.1f} seconds")
            if own_memory_bytes() > most_bytes:
                go_on(slowly=True)  # another thread may have taken them, so try once more
                raise _OverrunError(format_bytes(allowed_bytes))
            next_look = time.monotonic() + _LOOK_SECONDS
        return on_line

    outer = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == _TEMPLATE_FILE else None)
    try:
        yield
    except _OverrunError as overrun:
        message = f"The chat template did not finish within {overrun}. It may loop on these messages."
        raise ApiError(message, param="messages") from None
    finally:
        sys.settrace(outer)
