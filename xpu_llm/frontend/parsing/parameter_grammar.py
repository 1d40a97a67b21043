"""The grammar of a call's parameters, in the formats that write each one by itself."""

import json
import re
from dataclasses import dataclass
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.tools import ANNOTATIONS, DEFINITIONS, OBJECT_KEYWORDS, Schema, Tool
from xpu_llm.frontend.parsing.xml_values import ValueKind, branches, referred

_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)|"\$(id|anchor)"')


@dataclass(frozen=True)
class Spelling:
    """How a format writes one parameter. Some fields are in Lark, and the others text."""

    before_key: str  # Lark
    after_key: str  # Lark
    value_end: str = ""
    after_value: str = ""  # Lark
    separator: str = ""
    tags: tuple[str, ...] = ()  # with any, a string is bare text that has none of them
    quote: str = ""  # around such text; without one, other values are bare too
    key: str = r"[\w.-]+"  # a regex for those that can be written
    around: tuple[str, str] = ("", "")  # all parameters, unless they are one JSON object


def body_rules(
    rule: str, tool: Tool, spelling: Spelling, token_of: lark.TokenOf, embed: lark.Embed
) -> list[str]:
    """Defines `rule` as a call's parameters.

    Separate parameters cannot express a schema that ties them together; its arguments are one JSON object.
    """
    root, rules = tool.arguments_schema, list[str]()
    separator, opening, closing = (
        lark.marked(token_of, text) for text in (spelling.separator, *spelling.around)
    )
    tags = "|".join(map(lark.escaped, spelling.tags))

    def as_text(name: str, text: str) -> str:
        start, end = lark.marked(token_of, spelling.quote), spelling.quote or spelling.value_end
        # One terminal with its closing tag: the lexer is greedy, and would not give the tag back.
        rules.append(f"{name.upper()}: ({text}) {'' if token_of(end) is not None else lark.literal(end)}")
        return f"{start} {name.upper()} {lark.marker(end, token_of) if token_of(end) is not None else ''}"

    def as_json(name: str, schema: Schema) -> str:
        rules.append(lark.json_rule(name, schema, embed))
        return f"{name} {lark.marked(token_of, spelling.value_end)}"

    def parameter(key: str, value: str) -> str:
        return f"{spelling.before_key} {key} {spelling.after_key} ({value}) {spelling.after_value}"

    if root.keys() - ANNOTATIONS == {"type"}:
        values = [as_text(f"{rule}_text", lark.text_without(tags))] if tags else []
        values += [as_json(f"{rule}_json", {})] if spelling.quote or not tags else []
        rules.append(
            f"{rule}_one: "
            + parameter(r"/[A-Za-z_][A-Za-z0-9_]*/" if separator else r"/[\w.-]+/", " | ".join(values))
        )
        return [f"{rule}: {opening} ({rule}_one ({separator} {rule}_one)*)? {closing}", *rules]
    if (schema := _separable(root, spelling.key)) is None:
        return [
            f"{rule}: {rule}_json" + ' "\\n"?' * (not separator),
            lark.json_rule(f"{rule}_json", root, embed),
        ]
    definitions, properties = (
        {key: root[key] for key in DEFINITIONS if key in root},
        schema.get("properties", {}),
    )
    # A `first` rule has the parameters from some one on, and a `later` one has a separator before each.
    for index, (key, value) in enumerate(properties.items()):
        name, kind = f"{rule}_{index}", ValueKind(value, root)
        if (
            tags
            and not (spelling.quote and "null" in kind.types)
            and (text := _text_terminal(value, root, tags))
        ):
            written = as_text(name, text)
        else:
            written = as_json(f"{name}_json", value | (definitions if '"$ref"' in json.dumps(value) else {}))
        following, is_required = f"{rule}_{index + 1}", key in schema.get("required", ())
        rules += [
            f"{name}: {parameter(lark.literal(key), written)}",
            f"{name}_first: {name} {following}_later" + ("" if is_required else f" | {following}_first"),
            f"{name}_later: ({separator} {name}){'' if is_required else '?'} {following}_later",
        ]
    rules += (f'{rule}_{len(properties)}_{place}: ""' for place in ("first", "later"))
    return [f"{rule}: {opening} {rule}_0_first {closing}", *rules]


def _separable(root: Schema, keys: str) -> Schema | None:
    schema = root
    if root.keys() - ANNOTATIONS - set(DEFINITIONS) == {"type", "$ref"}:
        schema = referred(root, root)
    if not isinstance(schema, dict) or not schema.keys() <= OBJECT_KEYWORDS:
        return None
    properties, required = schema.get("properties", {}), schema.get("required", [])
    is_separable = (
        isinstance(properties, dict)
        and isinstance(required, list)
        and (properties or schema.get("additionalProperties") is False)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(re.fullmatch(keys, key) and isinstance(value, dict) for key, value in properties.items())
        and not _OTHER_REFERENCE.search(json.dumps(root))
    )
    return schema if is_separable else None


def _text_terminal(schema: Schema, root: Schema, tags: str) -> str | None:
    """The value as bare text, if the schema is simple enough. Any other is JSON, a string in quotes."""
    kind = ValueKind(schema, root)
    if not kind.is_string:
        return None
    leaves = [one for one in branches(schema, root) if one.keys() - ANNOTATIONS not in ({"anyOf"}, {"$ref"})]
    choices = []
    for leaf in leaves:
        if (choice := _text_choice(leaf, kind, tags)) is None:
            return None
        choices.append(choice)
    return "(" + " | ".join(choices) + ")"


def _text_choice(schema: Schema, kind: ValueKind, tags: str) -> str | None:
    if schema.get("type") in ("null", ["null"]):
        return '"null"'
    if kind.is_text:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not re.fullmatch(r"[0-9]+,[0-9]*", f"{least},{most}"):
            return None
        return f"(/(?s:.{{{least},{most}}})/ & ~/(?s:.*)({tags})(?s:.*)/)"
    if schema.keys() - ANNOTATIONS - {"type"} not in ({"enum"}, {"const"}):
        return None
    values: Any = schema.get("enum", [schema.get("const")])
    if not (isinstance(values, list) and values and all(map(_is_plain, values))):
        return None
    return " | ".join(map(lark.literal, values))


def _is_plain(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not any(character in value for character in '"<')
