"""vLLM's `EngineArgs`, as scripts use it: the settings of an `LLM`, and flags for their own parsers."""

import argparse
import json
from dataclasses import fields, make_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from xpu_llm.cli.parser import argument_type
from xpu_llm.launch.settings import args
from xpu_llm.launch.settings.flag import Flag, flags_of, spelled

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)

_FIELDS = sorted(
    (one for one in fields(args.EngineArgs) if one.name not in flags_of(args.PlanArgs)),
    key=lambda one: one.name != "model",
)

if TYPE_CHECKING:

    class _Settings:
        def __init__(self, model: str | None = None, **settings: Any) -> None: ...

        def __getattr__(self, name: str) -> Any: ...

else:
    _Settings = make_dataclass("EngineArgs", [(one.name, one.type, one.default) for one in _FIELDS])


class EngineArgs(_Settings):
    """A dataclass with a field for each flag. `LLM(**dataclasses.asdict(args))` checks the values."""

    @staticmethod
    def add_cli_args(parser: _Parser) -> _Parser:
        group, flags = parser.add_argument_group("engine"), flags_of(args.EngineArgs)
        for one in _FIELDS:
            flag = flags[one.name]
            how: dict[str, Any] = {"default": one.default, "help": flag.help or argparse.SUPPRESS}
            if flag.check is None:
                how["action"] = argparse.BooleanOptionalAction if flag.can_be_negated else "store_true"
            else:
                how |= {"type": argument_type(partial(_plain_value, flag)), "metavar": flag.metavar}
                how["nargs"] = "+" if flag.takes_several else None
            group.add_argument(spelled(one.name), *filter(None, [flag.alias]), **how)
        return parser

    @classmethod
    def from_cli_args(cls, options: argparse.Namespace) -> Self:
        """The script's own flags are left out."""
        return cls(**{one.name: getattr(options, one.name) for one in _FIELDS if hasattr(options, one.name)})


def _plain_value(flag: Flag, text: str) -> Any:
    """What a script would write itself, so that `LLM` takes it."""
    value = flag.check(text) if flag.check else text
    if isinstance(value, str | int | float | dict | None):
        return value
    return json.loads(text) if text.lstrip().startswith("{") else text
