"""Pieces of grammars in llguidance's Lark syntax."""

import json
from collections.abc import Callable, Mapping, Sequence

from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.tools import Schema, Tool

TokenOf = Callable[[str], int | None]
Embed = Callable[[Schema], Schema]


def literal(text: str) -> str:
    return dumps(text).replace("\x7f", "\\u007f")


def marker(text: str, token_of: TokenOf) -> str:
    token = token_of(text)
    return literal(text) if token is None else f"<[{token}]>"


def marked(token_of: TokenOf, *texts: str) -> str:
    """One after another, each as its token if it is one."""
    return " ".join(marker(text, token_of) for text in texts if text)


def text_without(*patterns: str) -> str:
    """A terminal for any text in which none of the regexes matches."""
    return f"/(?s:.*)/ & ~/(?s:.*)({'|'.join(patterns)})(?s:.*)/"


def escaped(text: str) -> str:
    """As a regex."""
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)


def text_or_calls(bodies: Mapping[str, str], token_of: TokenOf, between: Sequence[int]) -> list[str]:
    """The rule `start`: free text, in which each marker must be followed by its body.

    `between` are special tokens that the text may have.
    """
    rules, pieces = ["TEXT: /(?s:.*)/"], [f"TEXT? <[{token}]>" for token in between]
    for index, (opening, body) in enumerate(bodies.items()):
        rules.append(f"opening_{index}[lazy]: TEXT {literal(opening)}")
        pieces.append(f"opening_{index} {body}")
        if token_of(opening) is not None:
            pieces.append(f"TEXT? {marker(opening, token_of)} {body}")
    return [f"start: ({' | '.join(pieces)})* TEXT?", *rules]


def json_rule(name: str, schema: Schema, embed: Embed) -> str:
    """Each schema is a document of its own, so its references keep their meaning."""
    return f"{name}: %json {json.dumps(embed(schema))}"


def repeated(item: str, separator: str, several: bool) -> str:
    return f"{item} ({separator} {item})*" if several else item


def tagged_calls(opening: str, several: bool, token_of: TokenOf) -> list[str]:
    """The rule `start`: lines that each have the marker and a `body`."""
    return [
        f"start: {repeated('tagged', literal(chr(10)), several)}",
        f"tagged: {marker(opening, token_of)} body",
    ]


def call_rules(tools: Sequence[Tool], head: Callable[[str], str], tail: str, embed: Embed) -> list[str]:
    """The rule `call`: `head` of a tool's name, its arguments as JSON, and `tail`."""
    calls = [f"{head(tool.name)} arguments_{index} {tail}" for index, tool in enumerate(tools)]
    schemas = [json_rule(f"arguments_{i}", tool.arguments_schema, embed) for i, tool in enumerate(tools)]
    return ["call: " + " | ".join(calls), *schemas]


def call_object_rules(tools: Sequence[Tool], arguments_key: str, embed: Embed) -> list[str]:
    def head(name: str) -> str:
        return literal(f'{{"name": {dumps(name)}, "{arguments_key}": ')

    return call_rules(tools, head, literal("}"), embed)
