"""Parameters written as bare text, whose type only the tool's schema can tell."""

import re
from typing import Any

from xpu_llm.frontend.parsing.cursor import Sink
from xpu_llm.frontend.parsing.json_text import as_json, dumps, escaped
from xpu_llm.frontend.parsing.tools import ANNOTATIONS, Schema

_TEXT_KEYWORDS = ANNOTATIONS | {"type", "minLength", "maxLength"}
_ALL_TYPES = frozenset({"string", "number", "boolean", "null", "object", "array"})
_PYTHON_TYPES = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
_TYPE_BY_FIRST = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "{": "object", "[": "array"}
_NULLS = ("null", "None")
_STRING_SIGNS = re.compile(r'\\.|["\n]')


def referred(schema: Schema, root: Schema) -> Any:
    """What the schema's `$ref` points to within the root, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schema, and all that it refers to or combines. Schemas come from clients, and may be anything."""
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [*_listed(schema, "anyOf"), *_listed(schema, "oneOf"), *_listed(schema, "allOf")]
            pending.append(referred(schema, root))
    return list(found.values())


def properties_of(root: Schema) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for branch in reversed(branches(root, root)):
        if isinstance(branch.get("properties"), dict):
            properties |= branch["properties"]
    return properties


class ValueKind:
    """`is_text`: any text of the right length is valid, so quotes around a value are part of it."""

    def __init__(self, schema: Any, root: Schema) -> None:
        types: set[str] = set()
        self.is_text = True
        for branch in branches(schema, root):
            own = _types(branch)
            types |= own | ({"null"} if own and branch.get("nullable") else set())
            combines = not own and any(key in branch for key in ("anyOf", "oneOf", "allOf", "$ref"))
            allowed = ANNOTATIONS | {"anyOf", "$ref"} if combines else _TEXT_KEYWORDS
            self.is_text &= branch.keys() <= allowed and bool(own or combines)
            if not (own or combines):
                types |= _ALL_TYPES
        self.types = frozenset(types) or _ALL_TYPES
        self.is_string = self.types - {"null"} == {"string"}
        self.is_text &= self.is_string

    def as_json(self, text: str) -> str:
        """Text that is no JSON stays a string whatever the declared type, for the client to reject."""
        bare = text.strip()
        if self.is_string and (self.is_text or not text.startswith('"')):
            return "null" if "null" in self.types and text in _NULLS else dumps(text)
        if "string" in self.types and bare in ("NaN", "Infinity", "-Infinity"):
            return dumps(text)
        value = as_json(bare.lower() if bare.lower() in ("true", "false") else bare)
        if value and ("string" not in self.types or _TYPE_BY_FIRST.get(value[0], "number") in self.types):
            return value
        return dumps(text)


class ValueWriter:
    """Streams a value as soon as it can only be a string; holds any other until it is whole."""

    def __init__(self, kind: ValueKind, write: Sink) -> None:
        self._kind = kind
        self._write = write
        self._held: list[str] = []
        self._may_stream = kind.is_string
        self._streams = False
        self._scanned = 0  # of the held pieces
        self._is_quoted = False

    def is_in_json_string(self) -> bool:
        """Such a string may hold a closing tag, and no line break."""
        if self._kind.is_text or not self._held or self._held[0][0] not in '"[{':
            return False
        for sign in _STRING_SIGNS.findall("".join(self._held[self._scanned :])):
            self._is_quoted = sign != "\n" and self._is_quoted != (sign == '"')
        self._scanned = len(self._held)
        return self._is_quoted

    def add(self, text: str) -> None:
        if self._streams:
            self._write(escaped(text))
        elif text:
            self._held.append(text)
            self._may_stream &= self._kind.is_text or not self._held[0].startswith('"')
            if self._may_stream and len(held := "".join(self._held)) > len("null"):
                self._streams = True
                self._write('"' + escaped(held))

    def close(self) -> None:
        self._write('"' if self._streams else self._kind.as_json("".join(self._held)))


def _listed(schema: Schema, key: str) -> list[Any]:
    return list(schema[key]) if isinstance(schema.get(key), list) else []


def _types(schema: Schema) -> set[str]:
    if names := _listed(schema, "type") or ([schema["type"]] if "type" in schema else []):
        return {"number" if name == "integer" else str(name) for name in names} & _ALL_TYPES
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    return {_PYTHON_TYPES.get(type(value), "number") for value in values}
