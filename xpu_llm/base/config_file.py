"""Reads a checkpoint's JSON files, with errors that name the file and the field."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.base.overrides import overridden


def reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


class Fields:
    """A JSON object. Null counts as absent; a field without a default is required."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.origin = origin

    @classmethod
    def read(cls, path: Path) -> "Fields":
        try:
            reject_lfs_pointer(path)
            # Given bytes, json recognises a byte order mark and UTF-16.
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise InputError(f"{path} must hold a JSON object.")
        return cls(values, str(path))

    def overridden(self, overrides: Mapping[str, Any]) -> "Fields":
        return Fields(overridden(self.values | dict.fromkeys(self.nulls), overrides), self.origin)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.invalid(key, f"a whole number from {least} to {(1 << 31) - 1}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self._get(key, None)
        if not (isinstance(values, list) and len(values) == length and all(map(_is_positive, values))):
            raise self.invalid(key, f"a list of {length} positive numbers")
        return tuple(map(float, values))

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def section(self, key: str) -> "Fields":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Fields(value, f"{self.origin}, {key}")

    def invalid(self, key: str, expected: str) -> InputError:
        return InputError(f"{self.origin}: {key} must be {expected}, not {json.dumps(self.values.get(key))}.")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise InputError(f"{self.origin} has no {key}.")
        return value
