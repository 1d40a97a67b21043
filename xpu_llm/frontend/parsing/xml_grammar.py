"""The grammar of the parameters of a call in Qwen3-Coder's format."""

import json
import re
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.tools import ANNOTATIONS, DEFINITIONS, OBJECT_KEYWORDS, Schema, Tool
from xpu_llm.frontend.parsing.xml_values import ValueKind, branches, referred

_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)|"\$(id|anchor)"')
_KEY = re.compile(r"[^\s<>]([^\n<>]*[^\s<>])?")
_VALUE_END = "\n</parameter>\n"
_TAGS = r"<\/parameter>|<parameter=|<\/function>"


def body_rules(rule: str, tool: Tool, embed: lark.Embed) -> list[str]:
    """Defines `rule` as the text between the function's tags.

    Separate parameters cannot express a schema that ties them together; its arguments are one JSON object.
    """
    root = tool.arguments_schema
    if root.keys() - ANNOTATIONS == {"type"}:
        value = f"({lark.text_without(_TAGS)}) {lark.literal(_VALUE_END)}"
        return [f"{rule}: {rule.upper()}*", f'{rule.upper()}: "<parameter=" /[\\w.-]+/ ">\\n" {value}']
    schema = _separable(root)
    if schema is None:
        return [f'{rule}: {rule}_json "\\n"', lark.json_rule(f"{rule}_json", root, embed)]
    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    sequence, rules = [], []
    for index, (key, value) in enumerate(schema.get("properties", {}).items()):
        name = f"{rule}_{index}"
        opening = lark.literal(f"<parameter={key}>\n")
        if (text := _text_terminal(value, root)) is not None:
            # One terminal with its closing tag: the lexer is greedy, and would not give the tag back.
            rules.append(f"{name.upper()}: {text} {lark.literal(_VALUE_END)}")
            parameter = f"{opening} {name.upper()}"
        else:
            needed = definitions if '"$ref"' in json.dumps(value) else {}
            rules.append(lark.json_rule(name, value | needed, embed))
            parameter = f"{opening} {name} {lark.literal(_VALUE_END)}"
        sequence.append(parameter if key in schema.get("required", ()) else f"({parameter})?")
    return [f"{rule}: " + (" ".join(sequence) or '""'), *rules]


def _separable(root: Schema) -> Schema | None:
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
        and all(_KEY.fullmatch(key) and isinstance(value, dict) for key, value in properties.items())
        and not _OTHER_REFERENCE.search(json.dumps(root))
    )
    return schema if is_separable else None


def _text_terminal(schema: Schema, root: Schema) -> str | None:
    """The value as bare text, if the schema is simple enough. Any other is JSON, a string in quotes."""
    kind = ValueKind(schema, root)
    if not kind.is_string:
        return None
    leaves = [one for one in branches(schema, root) if one.keys() - ANNOTATIONS not in ({"anyOf"}, {"$ref"})]
    choices = []
    for leaf in leaves:
        if (choice := _text_choice(leaf, kind)) is None:
            return None
        choices.append(choice)
    return "(" + " | ".join(choices) + ")"


def _text_choice(schema: Schema, kind: ValueKind) -> str | None:
    if schema.get("type") in ("null", ["null"]):
        return '"null"'
    if kind.is_text:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not re.fullmatch(r"[0-9]+,[0-9]*", f"{least},{most}"):
            return None
        return f"(/(?s:.{{{least},{most}}})/ & ~/(?s:.*)({_TAGS})(?s:.*)/)"
    if schema.keys() - ANNOTATIONS - {"type"} not in ({"enum"}, {"const"}):
        return None
    values: Any = schema.get("enum", [schema.get("const")])
    if not (isinstance(values, list) and values and all(map(_is_plain, values))):
        return None
    return " | ".join(map(lark.literal, values))


def _is_plain(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not any(character in value for character in '"<')
