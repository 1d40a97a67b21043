"""An argument parser that takes flags as vLLM's does, and makes them from the fields of a dataclass."""

import argparse
import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from inspect import get_annotations
from typing import Any, NoReturn, TypeVar

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.launch.settings.checks import json_object, nearest
from xpu_llm.launch.settings.flag import flags_of, spelled

_Args = TypeVar("_Args")


def args_of(kind: type[_Args], options: argparse.Namespace) -> _Args:
    return kind(**{name: getattr(options, name) for name in flags_of(kind) if name in options})


def argument_type(check: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return check(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


class Parser(argparse.ArgumentParser):
    """Flags may be spelled with - or _, and cut to an unambiguous prefix.

    One whose metavar is JSON may also be given key by key: --flag.a.b VALUE, or --flag.a+ ITEM,ITEM.
    """

    def add_flags(self, kind: type, leave_out: Container[str] = ()) -> None:
        self.add_argument("model", nargs="?", default=argparse.SUPPRESS, metavar="MODEL", help="as --model")
        flags = {name: described for name, described in flags_of(kind).items() if name not in leave_out}
        for section in (*kind.__mro__[1:-1], kind):
            add = self.add_argument_group(section.__doc__).add_argument
            for name in (name for name in get_annotations(section) if name in flags):
                one = flags[name]
                how: dict[str, Any] = {"default": getattr(kind, name), "help": one.help or argparse.SUPPRESS}
                if one.check is None:
                    how["action"] = argparse.BooleanOptionalAction if one.can_be_negated else "store_true"
                else:
                    nargs = "+" if one.takes_several else None
                    how |= {"type": argument_type(one.check), "metavar": one.metavar, "nargs": nargs}
                add(spelled(name), *filter(None, [one.alias]), **how)

    def parse(self, words: Sequence[str], given: argparse.Namespace | None = None) -> argparse.Namespace:
        """`given` takes the place of defaults."""
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        options, unknown = self.parse_known_args(self._with_keys_joined(dashed), given)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0])
            flags = [flag for action in self._actions for flag in action.option_strings]
            self.error(f"unknown argument {word}.{nearest(word.partition('=')[0], flags)}")
        return options

    def _with_keys_joined(self, words: Sequence[str]) -> list[str]:
        flags = {flag for a in self._actions if a.metavar == "JSON" for flag in a.option_strings}
        kept: list[str] = []
        objects: dict[str, dict[str, Any]] = {}
        rest = iter(words)
        for word in rest:
            name, equals, text = word.partition("=")
            flag, *keys = name.removesuffix("+").split(".")
            if flag not in flags or not keys:
                kept.append(word)
                continue
            value = text if equals else next(rest, None)
            if value is None or not all(keys) or (not equals and value.startswith("--")):
                self.error(f"argument {name}: expected a key and its value, as in {flag}.KEY VALUE")
            if flag not in objects:
                objects[flag] = self._whole_object(flag, words)
            _set_key(objects[flag], keys, value, appends=name.endswith("+"))
        return kept + [f"{flag}={json.dumps(values)}" for flag, values in objects.items()]

    def _whole_object(self, flag: str, words: Sequence[str]) -> dict[str, Any]:
        """What the flag's single keys are added to."""
        whole = Parser(prog=self.prog, add_help=False, allow_abbrev=False)
        whole.add_argument(flag, dest="values", type=argument_type(json_object), default={})
        return dict(whole.parse_known_args(words)[0].values)

    def words_for(self, options: argparse.Namespace, leave_out: Container[str]) -> Iterator[str]:
        """Flags that parse to these options again, spelled in full."""
        for action in {action.dest: action for action in self._actions if action.option_strings}.values():
            value = getattr(options, action.dest, action.default)
            if action.dest in leave_out or value == action.default:
                continue
            yield action.option_strings[-1 if value is False else 0]
            if isinstance(value, list):
                yield from value
            elif isinstance(value, dict):
                yield json.dumps(value)
            elif action.nargs != 0:
                yield f"{value >> 20}MiB" if action.metavar == "SIZE" and value % MIB == 0 else str(value)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


def _set_key(values: dict[str, Any], keys: Sequence[str], text: str, appends: bool) -> None:
    for key in keys[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    if appends:
        earlier = values.get(keys[-1])
        values[keys[-1]] = [*(earlier if isinstance(earlier, list) else ()), *text.split(",")]
        return
    try:
        values[keys[-1]] = json.loads(text)
    except (ValueError, RecursionError):
        values[keys[-1]] = text
