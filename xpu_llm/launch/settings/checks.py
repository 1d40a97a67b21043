"""Each check turns a setting's text into its value, or raises InputError."""

import difflib
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import parse_bytes

_MEDIA_OPTIONS = {
    "image": ("count", "width", "height"),
    "video": ("count", "num_frames", "width", "height"),
    "audio": ("count", "length"),
}


def json_object(text: str) -> dict[str, Any]:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"""It must be a JSON object, '{{"key": 1}}' ({error}).""") from None
    if not isinstance(values, dict):
        raise InputError(f"""It must be a JSON object, '{{"key": 1}}', not {text}.""")
    return values


def nearest(word: str, known: Collection[str]) -> str:
    close = [name for name in known if name.endswith(f"_{word}")] or difflib.get_close_matches(
        word, known, n=1
    )
    return f" Did you mean {close[0]}?" if close else ""


def whole_number(least: int, most: int = (1 << 31) - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (re.fullmatch(r"-?[0-9]{1,20}", text) and least <= int(text) <= most):
            raise InputError(f"{text!r} is not a whole number from {least} to {most}.")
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
            raise InputError(f"{text!r} is not a number {start} {lowest:g} up to {highest:g}.")
        return value

    return parse


def size(text: str) -> int:
    try:
        count = parse_bytes(text)
    except (ValueError, OverflowError):
        count = 0
    if count <= 0:
        raise InputError(f"{text!r} is not a positive size such as 6GiB or 512MiB.")
    return count


def one_of(meanings: Mapping[str, Any]) -> Callable[[str], Any]:
    """Looks a name up, ignoring case."""

    def parse(text: str) -> Any:
        if text.lower() not in meanings:
            supported = ", ".join(meanings)
            raise InputError(
                f"{text!r} is not supported. Supported: {supported}.{nearest(text.lower(), meanings)}"
            )
        return meanings[text.lower()]

    return parse


def among(*names: str) -> Callable[[str], Any]:
    return one_of({name: name for name in names})


def listed(pattern: str, example: str) -> Callable[[str], str]:
    """From vLLM's JSON list, or names with commas between; to the latter."""

    def parse(text: str) -> str:
        try:
            names = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
        except ValueError:
            names = [text]
        cleaned = [str(name).strip().rstrip("/").lower() for name in names]
        if wrong := [name for name in cleaned if name != "*" and not re.fullmatch(pattern, name)]:
            raise InputError(f"{wrong[0]!r} is neither * nor {example}.")
        return ",".join(cleaned)

    return parse


def media_limits(text: str) -> dict[str, Any]:
    """A count or options for each modality. Earlier versions of vLLM wrote image=2,video=0."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,9})\s*", item) for item in text.split(",")]
    if all(pairs):
        return {pair[1].lower(): int(pair[2]) for pair in pairs if pair}
    limits = json_object(text)
    for modality, limit in limits.items():
        known = _MEDIA_OPTIONS.get(modality, ("count",))
        for key, value in (limit if isinstance(limit, dict) else {"count": limit}).items():
            if key not in known:
                raise InputError(f"{modality} has no option {key}.{nearest(key, known)}")
            least = 0 if key == "count" else 1
            if not ((type(value) is int and value >= least) or (value is None and least)):
                raise InputError(
                    f"The {key} of {modality} must be a whole number from {least}, not {json.dumps(value)}."
                )
    return limits
