"""The flags that say how the model writes tool calls and thinking."""

import argparse
from collections.abc import Collection, Iterator

from xpu_llm.cli.parser import Parser
from xpu_llm.serving.parsing.registry import REASONING_FORMATS, TOOL_FORMATS


def add_parser_flags(parser: Parser) -> None:
    """Any name is accepted, so that command lines with vLLM's other parsers still serve plain chat."""
    flag = parser.add_argument_group("tool calls and reasoning").add_argument
    flag("--enable-auto-tool-choice", action="store_true", help="let the model decide whether to call a tool")
    flag(
        "--tool-call-parser",
        type=str.lower,
        metavar="NAME",
        help=f"{', '.join(TOOL_FORMATS)} (default: hermes)",
    )
    flag("--reasoning-parser", type=str.lower, metavar="NAME", help=", ".join(REASONING_FORMATS))


def parsers_in_use(options: argparse.Namespace) -> tuple[str | None, str | None]:
    """For tool calls, and for reasoning."""
    tools = options.tool_call_parser or ("hermes" if options.enable_auto_tool_choice else None)
    reasoning = options.reasoning_parser
    return tools if tools in TOOL_FORMATS else None, reasoning if reasoning in REASONING_FORMATS else None


def parsers_without_effect(options: argparse.Namespace) -> Iterator[str]:
    def unknown(flag: str, name: str | None, known: Collection[str]) -> Iterator[str]:
        if name and name not in known:
            yield f"{flag} {name} (supported: {', '.join(known)})"

    yield from unknown("--tool-call-parser", options.tool_call_parser, TOOL_FORMATS)
    yield from unknown("--reasoning-parser", options.reasoning_parser, REASONING_FORMATS)
