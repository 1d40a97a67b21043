"""One dataclass field makes a flag, its help and its keyword of `LLM`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from xpu_llm.base.errors import InputError
from xpu_llm.launch.settings.checks import nearest

_Args = TypeVar("_Args")


@dataclass(frozen=True)
class Flag:
    help: str  # none: it is not shown
    check: Callable[[str], Any] | None  # None: a switch
    metavar: str | None
    alias: str | None = None
    can_be_negated: bool = False
    takes_several: bool = False


def flag(help: str, check: Any = str, metavar: str | None = None, default: Any = None, **more: Any) -> Any:
    """With a default of True or False it is a switch."""
    is_switch = isinstance(default, bool)
    return field(
        default=default, metadata={"flag": Flag(help, None if is_switch else check, metavar, **more)}
    )


def flags_of(kind: Any) -> dict[str, Flag]:
    return {one.name: one.metadata["flag"] for one in fields(kind)}


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def from_keywords(kind: type[_Args], keywords: Mapping[str, Any]) -> _Args:
    """With the checks that the flags get. None is the default."""
    flags, values = flags_of(kind), dict[str, Any]()
    for name, value in keywords.items():
        if name not in flags:
            raise InputError(f"There is no setting {name}.{nearest(name, flags)}")
        try:
            values |= {} if value is None else {name: _checked(flags[name], value)}
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return kind(**values)


def _checked(described: Flag, value: Any) -> Any:
    if (described.check is None) != isinstance(value, bool):
        raise InputError(f"it takes {'a value' if described.check else 'True or False'}, not {value!r}.")
    if described.check is None:
        return value
    if described.takes_several:
        return [described.check(str(one)) for one in (value if isinstance(value, list | tuple) else [value])]
    text = json.dumps(value, default=str) if isinstance(value, dict | list | tuple) else str(value)
    return described.check(text.removeprefix("torch.") if type(value).__module__ == "torch" else text)
