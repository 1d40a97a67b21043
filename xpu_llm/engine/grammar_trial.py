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
MAX_BYTES = 30 << 20  # with the stack, the plan's room for preparing a request
# A quarter of what the engine's threads have, so that nothing passes here and overflows there.
_STACK_BYTES = 2 << 20
_MESSAGE_CHARACTERS = 400

Verdict = tuple[str, bool, int]  # the error, if any; whether its schemas are exact; the memory that it took


def parser_limits(max_lexer_states: int | None = None) -> LLParserLimits:
    """llguidance's own stop at 500 optional properties. Time and memory are bounded here and in `Grammar`."""
    return LLParserLimits(
        max_items_in_row=50_000,
        step_max_items=2_000_000,
        step_lexer_fuel=4_000_000,
        initial_lexer_fuel=10_000_000,
        max_lexer_states=max_lexer_states,
        verbose_errors=False,
    )


def with_note(grammar: str, size_bytes: int) -> str:
    """A comment tells the engine how much room to leave."""
    return f"# {size_bytes} bytes\n{grammar}"


def noted_bytes(grammar: str) -> int:
    return int(note[1]) if (note := re.match(r"# (\d+) bytes\n", grammar)) else 0


def brief(message: str) -> str:
    """llguidance quotes the grammar's lines around a fault, and a line may be a whole schema."""
    lines = (line.strip() for line in message.splitlines() if not re.match(r" *\d* *\||<non-verbose", line))
    text = " ".join(line for line in lines if line.strip("^"))
    text = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", text)
    half = _MESSAGE_CHARACTERS // 2
    return text if len(text) <= _MESSAGE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _verdict(grammar: str) -> Verdict:
    # Any token stands for every other here, since the model's own are not at hand.
    tokenizer, grammar = LLTokenizer("byte", slices=[]), re.sub(r"<\[[\d,-]+\]>", "<[256]>", grammar)
    before = own_memory_bytes()
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()  # only this shows a regex that matches nothing
    if error := matcher.get_error():
        return "no text satisfies it." if "NoExtension" in error else brief(error), True, 0
    is_exact = all(warning.startswith("Unknown format") for warning in matcher.get_grammar_warnings())
    return "", is_exact, own_memory_bytes() - before


def own_memory_bytes() -> int:
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * resource.getpagesize()


def _lower(limit: int, value: int) -> None:
    _, hard = resource.getrlimit(limit)
    resource.setrlimit(limit, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def limit_this_process() -> None:
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_CPU, MAX_SECONDS)
    _lower(resource.RLIMIT_DATA, MAX_BYTES)
    _lower(resource.RLIMIT_STACK, _STACK_BYTES)


def main() -> None:
    grammar = sys.stdin.buffer.read().decode()
    limit_this_process()
    print(json.dumps(_verdict(grammar)))


if __name__ == "__main__":
    main()
