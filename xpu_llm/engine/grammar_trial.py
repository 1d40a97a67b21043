"""Compiles the grammar on its standard input, under limits, and prints the verdict.

It is a process of its own because a grammar can take any time, memory or stack, and llguidance cannot be
interrupted. What passes here is safe to compile in the engine. It imports nothing of ours, to start quickly.
"""

import json
import re
import resource
import sys

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

MAX_SECONDS = 3
MAX_BYTES = 64 << 20
# A quarter of what the engine's threads have, so that nothing passes here and overflows there.
_STACK_BYTES = 2 << 20
_MESSAGE_CHARACTERS = 400
_MOST_WARNINGS = 32

LIMITS = LLParserLimits(verbose_errors=False)

Verdict = tuple[str, list[str]]  # the error, if any, and the warnings


def brief(message: str) -> str:
    """llguidance quotes the grammar's lines around a fault, and a line may be a whole schema."""
    lines = (line.strip() for line in message.splitlines() if not re.match(r" *\d* *\||<non-verbose", line))
    text = " ".join(line for line in lines if line.strip("^"))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", text)
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _verdict(grammar: str) -> Verdict:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if is_error:
        return brief(messages[0]), []
    # Only the first mask shows a regex that matches nothing. Token ids need the model's own vocabulary.
    matcher = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.is_error() and "<[" not in grammar:
        error = matcher.get_error()
        return "no text satisfies it." if "NoExtension" in error else brief(error), []
    important_first = sorted(messages, key=lambda message: not message.startswith("Unimplemented keys"))
    return "", [brief(message) for message in important_first[:_MOST_WARNINGS]]


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_CPU, MAX_SECONDS)
    _lower(resource.RLIMIT_DATA, MAX_BYTES)
    _lower(resource.RLIMIT_STACK, _STACK_BYTES)
    print(json.dumps(_verdict(grammar)))


if __name__ == "__main__":
    main()
