"""The flags that say how chats are written and read, and what a request gets that leaves a setting out."""

import argparse
from collections.abc import Iterator

from xpu_llm.cli.parser import Parser, json_object
from xpu_llm.frontend.parsing.registry import NO_PARSER, REASONING_FORMATS, TOOL_FORMATS

_KNOWN = {"--tool-call-parser": tuple(TOOL_FORMATS), "--reasoning-parser": (*REASONING_FORMATS, NO_PARSER)}


def add_parser_flags(parser: Parser) -> None:
    """Any name is accepted, so that command lines with vLLM's other parsers still serve."""
    flag = parser.add_argument_group("chats and replies").add_argument
    flag("--enable-auto-tool-choice", action="store_true", help="always on; accepted as in vLLM")
    for name, known in _KNOWN.items():
        flag(name, type=str.lower, metavar="NAME", help=f"{', '.join(known)} (default: the template's)")
    flag(
        "--default-chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help='variables for the template, as {"enable_thinking": false}; a request\'s own win',
    )
    flag(
        "--generation-config",
        default="auto",
        metavar="FOLDER",
        help="of the sampling defaults; auto: the model's (default); vllm: none",
    )
    flag("--override-generation-config", type=json_object, metavar="JSON", help='as {"temperature": 0.5}')


def named_parsers(options: argparse.Namespace) -> tuple[str | None, str | None]:
    """For tool calls, and for reasoning."""
    tools, reasoning = (name if name in _KNOWN[flag] else None for flag, name in _given(options))
    return tools, reasoning


def parsers_without_effect(options: argparse.Namespace) -> Iterator[str]:
    for flag, name in _given(options):
        if name and name not in _KNOWN[flag]:
            yield f"{flag} {name} (supported: {', '.join(_KNOWN[flag])})"


def _given(options: argparse.Namespace) -> Iterator[tuple[str, str | None]]:
    return zip(_KNOWN, (options.tool_call_parser, options.reasoning_parser), strict=True)
