"""How a `quantization_config` singles modules out: by name, or by pattern."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from xpu_llm.base.config_file import Fields
from xpu_llm.base.errors import InputError
from xpu_llm.spec.modules import spellings

_PLAIN_NAME = re.compile(r"[\w.]*")


def compiled(pattern: str, origin: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"{origin}: {pattern!r} is not a regular expression ({error}).") from None


def listed_names(config: Fields, key: str) -> list[str]:
    """Some tools nest such a list, and some join it with commas."""
    value = config.values.get(key, [])
    entries = value.split(",") if isinstance(value, str) else value
    if isinstance(entries, list):
        names = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]
        if all(isinstance(name, str) for name in names):
            return [name.strip() for name in names]
    raise config.invalid(key, "a list of module names and patterns")


def is_plain_name(entry: str) -> bool:
    return _PLAIN_NAME.fullmatch(entry) is not None


@lru_cache(maxsize=16)
def word_runs(module: str) -> tuple[str, ...]:
    """The names that stand for a module, the longest first: any run of its dotted words."""

    def runs(words: list[str]) -> Iterator[str]:
        return (".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end))

    found = {run for name in spellings(module) for run in runs(name.split("."))}
    return tuple(sorted(found, key=lambda run: (-len(run), run)))


class ModuleSet:
    """Names, compressed-tensors' patterns after "re:", and transformers' patterns for the start of a name."""

    def __init__(self, entries: Iterable[str], origin: str) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if is_plain_name(entry):
                self._names.add(entry.removesuffix(".weight").strip("."))
            elif entry.startswith("re:"):
                self._patterns.append(compiled(entry[3:], origin))
            else:  # a star that repeats nothing is a glob's
                pattern = re.sub(r"(?<![.)\]])\*", ".*", entry)
                self._patterns.append(compiled(rf"(?:{pattern})(?:\.|$)", origin))

    @classmethod
    def read(cls, config: Fields, *keys: str) -> "ModuleSet":
        return cls((name for key in keys for name in listed_names(config, key)), config.origin)

    def __bool__(self) -> bool:
        return bool(self._names or self._patterns)

    def __contains__(self, module: str) -> bool:
        if self._names and not self._names.isdisjoint(word_runs(module)):
            return True
        return any(pattern.match(name) for pattern in self._patterns for name in spellings(module))
