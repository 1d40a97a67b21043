"""Mutates and cuts replies, and checks what a parser promises for any text."""

import argparse
import json
import random
import sys
import time
from collections import Counter
from itertools import pairwise
from typing import Any

from xpu_llm.frontend.parsing.parts import Arguments, Call, Content, Part, Reasoning, merged
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat
from xpu_llm.frontend.parsing.registry import REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.frontend.parsing.reply_parser import ReplyParser
from xpu_llm.frontend.parsing.tool_format import ToolFormat
from xpu_llm.frontend.parsing.tools import Tool

PROPERTIES = {
    "text": {"type": "string"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"type": "string", "pattern": "^a"},
    "count": {"type": "integer"},
    "data": {"type": "object"},
}
TOOLS = [Tool("write", "", {"type": "object", "properties": PROPERTIES}), Tool("now")]
OTHER_FORMS = [
    '<tool_call>{"arguments": "{\\"count\\": 1}", "name": "write"}</tool_call>',
    '<|python_tag|>{"type": "function", "name": "write", "parameters": {"count": 1}}\n{"name": "now"}',
    '[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{"text": "\\ud83d\\ude42"}[TOOL_CALLS]now{}',
    "<function=write><parameter=count>1</parameter><parameter=text>\na\n<parameter=note>None</parameter>",
    '<tool_call>\n<function=write>\n{"data": [true, -1.5e3]}\n</function>\n</tool_call>',
]
FRAGMENTS = [
    *"{}[]\"'\\,:;<>=/ \n\t\r\0\x85-.e1aé漢🙂\ud800",
    *("<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>"),
    *("\n</parameter>\n", "<parameter=note>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<think>", "</think>", "[THINK]", "[/THINK]", '"name"', '"arguments"', '"parameters"', "write"),
    *("NaN", "-Infinity", "null", "None", "True", "\\u", "\\ud800", "\\udc00", "\\n", "[" * 50),
]


def noise(rng: random.Random, most: int = 8) -> str:
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, most)))


def seed_reply(rng: random.Random, tool_format: ToolFormat, reasoning: ReasoningFormat | None) -> str:
    values = {"text": noise(rng), "note": None, "code": "a", "count": 7, "data": {noise(rng, 2): [1.5, {}]}}
    calls = [
        (rng.choice(("write", "write", "now", "other")), dict(rng.sample(list(values.items()), count)))
        for count in rng.choices(range(len(values)), k=rng.randint(1, 3))
    ]
    thinking = f"{reasoning.start}\nHm.\n{reasoning.end}\n\n" if reasoning and rng.random() < 0.7 else ""
    written = rng.choice(OTHER_FORMS) if rng.random() < 0.3 else tool_format.written_calls(calls)
    return thinking + rng.choice(("", "Before. ")) + written + rng.choice(("", "\n", " After."))


def mutated(rng: random.Random, text: str) -> str:
    for _ in range(rng.choice((0, 1, 1, 2, 4, 12))):
        at = rng.randint(0, len(text))
        end = at + rng.choice((1, 1, 3, 12, 60))
        text = rng.choice(
            (
                text[:at] + noise(rng, 3) + text[at:],
                text[:at] + noise(rng, 3) + text[end:],
                text[:at] + text[end:],
                text[:end] + text[at:],
                text[:end],
            )
        )
    return text


def parse(pieces: list[str], *settings: Any) -> list[Part]:
    parser = ReplyParser(*settings)
    return merged([part for piece in pieces for part in parser.push(piece)] + parser.finish())


def is_complete(arguments: str) -> bool:
    """Raises unless the text is JSON or the beginning of it."""

    def refuse(constant: str) -> None:
        raise AssertionError(f"{constant} in the arguments")

    padded = arguments + " "  # Python rejects a whole \u escape that ends the text
    try:
        json.dumps(json.loads(padded, parse_constant=refuse), ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        if error.pos < len(arguments) and not error.msg.startswith("Unterminated string"):
            raise
        return False
    return True


def check(rng: random.Random, name: str, counts: Counter[str]) -> None:
    tool_format = TOOL_FORMATS[name]
    reasoning = rng.choice((None, None, *REASONING_FORMATS.values()))
    settings = (tool_format, TOOLS, reasoning, reasoning is not None and rng.random() < 0.2)
    text = mutated(rng, seed_reply(rng, tool_format, reasoning))
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 20))), len(text)]
    try:
        parts = parse([text], *settings)
        assert parse([text[start:end] for start, end in pairwise(cuts)], *settings) == parts, cuts
        assert parse(list(text), *settings) == parts
        for before, part in pairwise([None, *parts, None]):
            assert isinstance(before, Call) == isinstance(part, Arguments)
            assert before is None or not isinstance(part, Reasoning)
            if part is not None:
                assert (part.name if isinstance(part, Call) else part.text).encode()
            if isinstance(part, Arguments):
                counts["complete calls" if is_complete(part.text) else "unfinished calls"] += 1
        if reasoning is None and text and not any(isinstance(part, Call) for part in parts):
            assert parts == [Content(text.replace("\ud800", "\N{REPLACEMENT CHARACTER}"))]
    except Exception as error:
        error.add_note(f"{name}, {settings[2:]}: {text!a}")
        raise
    counts["replies"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", choices=TOOL_FORMATS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    if not __debug__:
        sys.exit("The checks are assertions: run Python without -O.")
    rng = random.Random(flags.seed)
    counts: Counter[str] = Counter()
    deadline = time.monotonic() + 60 * flags.minutes
    while time.monotonic() < deadline:
        check(rng, flags.parser, counts)
    figures = ", ".join(f"{count:,} {what}" for what, count in sorted(counts.items()))
    print(f"{flags.parser}: no failure in {figures} ({time.process_time():.0f} s of CPU)")


if __name__ == "__main__":
    main()
