"""Parses a reply whole and a character at a time, which must give the same."""

import json

from xpu_llm.frontend.parsing.parts import Arguments, Call, merged
from xpu_llm.frontend.parsing.registry import REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.frontend.parsing.reply_parser import ReplyParser
from xpu_llm.frontend.parsing.tools import Tool

FORMATS = list({id(format): name for name, format in reversed(TOOL_FORMATS.items())}.values())
TOOLS = [Tool("f", "", {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}), Tool("g")]


def parser_for(tool_format=None, tools=TOOLS, reasoning=None, is_open=False):
    return ReplyParser(TOOL_FORMATS.get(tool_format), tools, REASONING_FORMATS.get(reasoning), is_open)


def parse_pieces(pieces, *settings, **named):
    parser = parser_for(*settings, **named)
    return merged([part for piece in pieces for part in parser.push(piece)] + parser.finish())


def parse(text, *settings, **named):
    parts = parse_pieces([text], *settings, **named)
    assert parse_pieces(text, *settings, **named) == parts
    return parts


def call(name, arguments="{}"):
    return [Call(name), Arguments(arguments)]


def only_calls(parts):
    assert [type(part) for part in parts] == [Call, Arguments] * (len(parts) // 2)
    return [(a.name, json.loads(b.text)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
