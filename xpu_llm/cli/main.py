"""Picks the command, and turns the failures that a user can mend into a message and an exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from xpu_llm.base.errors import InputError, UserError

_COMMANDS = {
    "serve": "serve a model through the OpenAI API",
    "chat": "talk to a running server, or to a model, in the terminal",
    "plan": "work out whether a run fits, or which GPUs it needs",
    "quantize": "save a model in a low-bit format, rounded or calibrated",
    "doctor": "list devices and what is missing, and check the kernels on this machine",
    "bench": "measure any OpenAI-style server, alone or beside a peer",
}
_MODULES = {"chat": "chat.command"}
_USAGE = "usage: xpu-llm COMMAND [flags]\n\n" + "\n".join(
    f"  {name:<10}{text}" for name, text in _COMMANDS.items()
)


def main(words: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if words is None else words) or [""]
    try:
        if command in ("-h", "--help", "--version"):
            print(
                import_module("importlib.metadata").version("xpu-llm") if command == "--version" else _USAGE
            )
            return 0
        if command not in _COMMANDS:
            raise InputError(f"There is no command {command!r}.\n{_USAGE}" if command else _USAGE)
        status: int = import_module(f"xpu_llm.cli.{_MODULES.get(command, command)}").run(rest)
        sys.stdout.flush()
    except UserError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `xpu-llm plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        return 128 + signal.SIGPIPE
    return status
