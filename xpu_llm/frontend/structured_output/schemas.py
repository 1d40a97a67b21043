"""Rewrites a JSON schema for llguidance, and says what of it a grammar then does not enforce."""

import re
from collections.abc import Iterator
from typing import Any

from xpu_llm.frontend.parsing.tools import Schema
from xpu_llm.frontend.parsing.xml_values import referred

# Enough for indented output. Without a bound, a model may write whitespace until its tokens run out.
_WHITESPACE = r"( |\n[ \t]{0,20})"
_ONE = ("items", "additionalItems", "additionalProperties", "propertyNames")
_MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
# What llguidance lacks, each with the values at which it asks for nothing.
_UNENFORCED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), (True, {})),
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_INEXACT = ("oneOf", "minProperties", "maxProperties")  # llguidance warns where it cannot enforce these
_COMBINING = ("allOf", "anyOf", "oneOf", "$ref")
_LARGEST = 2**53 - 1  # llguidance holds bounds as floats. A narrower range is valid under the wider one.
_LONGEST = 2**31 - 1
_PIECE = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.")
_LOOKING = re.compile(r"\\[1-9bBk]|\(\?<?[=!]")


class Rewritten:
    """Whatever `schema` admits is valid under the original too, but for the keywords in `unenforced`."""

    def __init__(self, original: Schema) -> None:
        self.unenforced: set[str] = set()
        self.may_be_inexact = False
        self._root = original
        try:
            self.schema: Schema = self._rewritten(original)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _rewritten(self, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        schema = dict(given)
        self._spell_out_names(schema)
        _narrow_numbers(schema)
        if isinstance(pattern := schema.get("pattern"), str) and _looks_around(pattern):
            self._split_pattern(schema, schema.pop("pattern"))
        if schema.get("unevaluatedProperties") is False and schema.keys().isdisjoint(_COMBINING):
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
        if schema.get("maxItems") in (0, 1):
            schema.pop("uniqueItems", None)
        for keyword in schema.keys() & _UNENFORCED.keys():
            self.unenforced |= {keyword} if schema.pop(keyword) not in _UNENFORCED[keyword] else set()
        self.may_be_inexact |= not schema.keys().isdisjoint(_INEXACT)
        for key, value in schema.items():
            if isinstance(value, list) and key in _MANY:
                schema[key] = list(map(self._rewritten, value))
            elif key in _ONE:
                schema[key] = self._rewritten(value)
            elif isinstance(value, dict) and (key in _NAMED or (given is self._root and key == "components")):
                schema[key] = self._each(value, nested=key == "components")
        return schema

    def _each(self, schemas: Schema, nested: bool) -> Schema:
        """OpenAPI keeps its schemas one level deeper."""
        return {
            name: self._each(one, False) if nested and isinstance(one, dict) else self._rewritten(one)
            for name, one in schemas.items()
        }

    def _spell_out_names(self, schema: Schema) -> None:
        """For a map whose keys are listed or follow a pattern."""
        names = schema.get("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = referred(names, self._root)
        if not isinstance(names, dict) or schema.keys() & {"properties", "patternProperties", *_COMBINING}:
            return
        values = schema.get("additionalProperties", True)
        asked = names.keys() - {"type", "title", "description"}
        keys = [names["const"]] if asked == {"const"} else names.get("enum") if asked == {"enum"} else None
        if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            schema["properties"] = dict.fromkeys(keys, values)
        elif (
            asked == {"pattern"} and isinstance(names["pattern"], str) and not _looks_around(names["pattern"])
        ):
            schema["patternProperties"] = {names["pattern"]: values}
        else:
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _split_pattern(self, schema: Schema, pattern: str) -> None:
        """Lookaheads at the start, as passwords have them, are patterns of their own."""
        patterns = list(_conjuncts(pattern))
        plain = [{"pattern": one} for one in patterns if not _looks_around(one)]
        if len(plain) < len(patterns):
            self.unenforced.add("pattern (with a lookaround or a backreference)")
        if plain and isinstance(others := schema.get("allOf", []), list):
            schema["allOf"] = [*others, *plain]


def bounded_schema(schema: Schema) -> Schema:
    """For `%json`. Its whitespace is bounded, and unknown formats are annotations, as the standard says."""
    return schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": True}}


def _narrow_numbers(schema: Schema) -> None:
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST:
            schema[keyword] = sign * _LARGEST
    for keyword in ("maxLength", "maxItems", "maxProperties"):
        if isinstance(bound := schema.get(keyword), int | float) and bound > _LONGEST:
            del schema[keyword]  # no reply is that long


def _looks_around(pattern: str) -> bool:
    return any(map(_LOOKING.fullmatch, _PIECE.findall(pattern)))


def _conjuncts(pattern: str) -> Iterator[str]:
    """Patterns that all match where this one does."""
    pieces, depth, start = _PIECE.findall(pattern), 0, 1
    ends = []
    for at, piece in enumerate(pieces):
        depth += piece.startswith("(") - (piece == ")")
        if depth == 0 and piece == "|":
            yield pattern
            return
        if depth == 0 and piece == ")":
            ends.append(at)
    for end in ends if pieces[0] == "^" else ():
        if pieces[start] not in ("(?=", "(?!") or pieces[end + 1 : end + 2] in (["?"], ["*"], ["{"]):
            break
        body = "".join(pieces[start + 1 : end])
        yield f"^(?:{body})" if pieces[start] == "(?=" else f"^(?!{body})"
        start = end + 1
    yield pieces[0] + "".join(pieces[start:])
