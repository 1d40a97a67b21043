"""The YAML file of --config: flags by their names, as in vLLM, and a list of models."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from xpu_llm.base.errors import InputError
from xpu_llm.base.sizes import MIB
from xpu_llm.launch.settings.checks import nearest
from xpu_llm.launch.settings.flag import Flag

_MODELS = "models"
_MOST_BYTES, _MOST_MODELS = 1 * MIB, 100
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Entry(NamedTuple):
    place: str  # for messages
    values: dict[str, Any]


class Settings(NamedTuple):
    values: dict[str, Any]
    entries: list[Entry]


def read_settings(name: str, flags: Mapping[str, Flag], common_only: Collection[str]) -> Settings:
    """`common_only` are the flags that no entry of the list may have."""
    try:
        with Path(name).expanduser().open("rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise InputError(f"--config {name} has over 1 MiB, so it is no file of settings.")
        return _Reader(name, text, flags, common_only).settings()
    except OSError as error:
        raise InputError(f"Cannot read --config {name}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{name} is not YAML in UTF-8, or in UTF-16 with a byte order mark.") from None


class _Reader:
    """It takes a value as it was typed: to YAML, `revision: 0123` is 83, and the name no is False."""

    def __init__(
        self, name: str, text: bytes, flags: Mapping[str, Flag], common_only: Collection[str]
    ) -> None:
        self._name, self._flags, self._common_only = name, flags, common_only
        self._loader = yaml.SafeLoader(text)

    def settings(self) -> Settings:
        if (root := self._loader.get_single_node()) is None:
            return Settings({}, [])
        pairs = self._pairs(root, self._name)
        if (listed := pairs.pop(_MODELS, None)) is None:
            return Settings(self._values(pairs, self._name), [])
        if not isinstance(models := listed[1], SequenceNode) or not 0 < len(models.value) <= _MOST_MODELS:
            raise _fault(self._name, listed[0], f"{_MODELS} must be a list of 1 to {_MOST_MODELS} entries.")
        entries = [self._entry(node, number) for number, node in enumerate(models.value, 1)]
        return Settings(self._values(pairs, self._name), entries)

    def _entry(self, node: Node, number: int) -> Entry:
        place = f"{self._name}, model {number}"
        if isinstance(node, ScalarNode):
            return Entry(f"{place} ({node.value})", {"model": node.value})
        pairs = self._pairs(node, place)
        names = (pairs[key][1] for key in ("served_model_name", "model") if key in pairs)
        place += next((f" ({name.value})" for name in names if isinstance(name, ScalarNode)), "")
        for key, _ in (pair for name, pair in pairs.items() if name in self._common_only):
            raise _fault(place, key, f"{key.value} holds for the whole server. Move it out of {_MODELS}.")
        return Entry(place, self._values(pairs, place))

    def _pairs(self, node: Node, place: str) -> dict[str, tuple[Node, Node]]:
        if not isinstance(node, MappingNode):
            raise _fault(place, node, "this must hold lines of KEY: VALUE, with a space after the colon.")
        own = set()
        for key, _ in node.value:
            if key.tag != _MERGE and _field(key) in own:
                raise _fault(place, key, f"{key.value} is given twice.")
            own.add(_field(key))
        self._loader.flatten_mapping(merged := MappingNode(node.tag, list(node.value)))
        return {_field(key): (key, value) for key, value in merged.value}

    def _values(self, pairs: Mapping[str, tuple[Node, Node]], place: str) -> dict[str, Any]:
        values = {}
        for given, (key, node) in pairs.items():
            name = given if given in self._flags else given.removeprefix("no_")
            if (flag := self._flags.get(name)) is None or (name != given and not flag.can_be_negated):
                known = [one.replace("_", "-") for one in (*self._flags, _MODELS)]
                hint = nearest(given.replace("_", "-"), known)
                raise _fault(place, key, f"there is no setting {given.replace('_', '-'):.80}.{hint}")
            try:
                if node.tag != _NULL:
                    value = self._value(flag, node)
                    values[name] = value if name == given else not value
            except InputError as error:
                raise _fault(place, key, f"{key.value}: {error}") from None
        return values

    def _value(self, flag: Flag, node: Node) -> Any:
        if flag.check is None:
            if (value := yaml.SafeLoader.bool_values.get(str(node.value).lower())) is None:
                raise InputError("It must be true or false.")
            return value
        if flag.takes_several:
            items = node.value if isinstance(node, SequenceNode) else [node]
            return [flag.check(self._text(item)) for item in items] or None
        if not isinstance(node, ScalarNode) and flag.check in (str, str.lower):
            raise InputError("It takes one value. Put text that begins with a bracket in quotes.")
        return flag.check(self._text(node))

    def _text(self, node: Node) -> str:
        if isinstance(node, ScalarNode):
            return str(node.value)
        try:
            return json.dumps(self._loader.construct_document(node), default=str)
        except (ValueError, TypeError) as error:
            raise InputError(f"It cannot be written as JSON: {error}.") from None


def _field(key: Node) -> str:
    return str(key.value).removeprefix("--").replace("-", "_")


def _fault(place: str, node: Node, cause: str) -> InputError:
    return InputError(f"{place}, line {node.start_mark.line + 1}: {cause}")
