"""Checks JSON against its schema, where a grammar could not. It prints the first fault, or nothing.

It is a process of its own, under limits, because a client's schema or pattern can take any time or memory.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from xpu_llm.engine.grammar_trial import limit_this_process


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    """`re` lacks some of what JSON schemas use, such as \\p{L}."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield ValidationError("pattern")


def _fault(schema: dict[str, Any], text: str) -> str:
    kind = validators.extend(validators.validator_for(schema, Draft202012Validator), {"pattern": _pattern})
    try:
        # An empty registry, so that no reference is fetched.
        error = next(kind(schema, registry=Registry()).iter_errors(json.loads(text)), None)
    except Exception as failure:  # the schema may be anything
        return f"it could not be checked ({type(failure).__name__})"
    return "" if error is None else f"{error.validator} fails at {error.json_path}"


def main() -> None:
    pairs = json.load(sys.stdin)
    limit_this_process()
    print(next(filter(None, (_fault(*pair) for pair in pairs)), ""), end="")


if __name__ == "__main__":
    main()
