"""An argument parser that takes flags as vLLM's does, and checks values with plain messages."""

import argparse
import difflib
import json
import math
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB, parse_bytes


class Parser(argparse.ArgumentParser):
    """Flags may be spelled with - or _, and cut to an unambiguous prefix.

    One whose metavar is JSON may also be given key by key: --flag.a.b VALUE, or --flag.a+ ITEM,ITEM.
    """

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        options, unknown = self.parse_known_args(self._with_keys_joined(dashed))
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
        whole.add_argument(flag, dest="values", type=json_object, default={})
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
                yield f"{value >> 20}MiB" if action.type is size and value % MIB == 0 else str(value)

    def switch_words(self, flag: str, is_on: bool) -> list[str]:
        """For a flag given as True or False. Words that will not parse, if it is no switch."""
        if (action := self._option_string_actions.get(flag)) is None or action.nargs != 0:
            return [f"{flag}={is_on}"]
        return [flag] if is_on else list(action.option_strings[1:])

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


def json_object(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"""It must be a JSON object, '{{"key": 1}}' ({error}).""") from None
    if not isinstance(values, dict):
        raise argparse.ArgumentTypeError(f"""It must be a JSON object, '{{"key": 1}}', not {text}.""")
    return values


def nearest(word: str, known: Collection[str]) -> str:
    close = [name for name in known if name.endswith(f"_{word}")] or difflib.get_close_matches(
        word, known, n=1
    )
    return f" Did you mean {close[0]}?" if close else ""


def whole_number(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"-?[0-9]{1,20}", text) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}.")
        return int(text)

    return parse


def number(lowest: float, highest: float, may_be_lowest: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (lowest < value <= highest or (may_be_lowest and value == lowest)):
            start = "from" if may_be_lowest else "above"
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a number {start} {lowest:g} up to {highest:g}."
            )
        return value

    return parse


def size(text: str) -> int:
    try:
        count = parse_bytes(text)
    except (ValueError, OverflowError):
        count = 0
    if count <= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive size such as 6GiB or 512MiB.")
    return count


def one_of(meanings: Mapping[str, Any]) -> Callable[[str], Any]:
    """Looks a name up, ignoring case."""

    def parse(text: str) -> Any:
        if text.lower() not in meanings:
            supported = ", ".join(meanings)
            raise argparse.ArgumentTypeError(
                f"{text!r} is not supported. Supported: {supported}.{nearest(text.lower(), meanings)}"
            )
        return meanings[text.lower()]

    return parse
