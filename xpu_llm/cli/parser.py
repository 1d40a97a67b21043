"""An argument parser that takes flags as vLLM's does, and checks values with plain messages."""

import argparse
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from xpu_llm.spec.errors import InputError
from xpu_llm.spec.sizes import parse_bytes


class Parser(argparse.ArgumentParser):
    """Flags may be spelled with - or _, and cut to an unambiguous prefix."""

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        options, unknown = self.parse_known_args(dashed)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0])
            flags = [flag for action in self._actions for flag in action.option_strings]
            self.error(f"unknown argument {word}.{_nearest(word.partition('=')[0], flags)}")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nSee `{self.prog} --help`.")


def _nearest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def whole_number(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"-?[0-9]{1,20}", text) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}.")
        return int(text)

    return parse


def fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1.")
    return value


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
                f"{text!r} is not supported. Supported: {supported}.{_nearest(text.lower(), meanings)}"
            )
        return meanings[text.lower()]

    return parse
