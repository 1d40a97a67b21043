"""Grammars for structured output, in llguidance's Lark syntax, checked before an engine sees them.

The functions that take a `param` block while they check, so call them on a worker thread.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from llguidance import regex_to_lark

from xpu_llm.engine import grammar_trial
from xpu_llm.engine.messages import Vocabulary
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.tokenizer import Tokenizer
from xpu_llm.spec.sizes import format_bytes

MAX_GRAMMAR_BYTES = 256 << 10

# Or llguidance forces its own tokens for fixed text, and walks to the end of that text however long it is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Enough for indented output. Without a bound, a model may write whitespace until its tokens run out.
_WHITESPACE = r"( |\n[ \t]{0,20})"
# llguidance ignores these, and a reply would then miss what the schema is about.
_UNENFORCED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef"),
)
_REMEMBERED = 256
_TRIAL_SECONDS = 60  # its processor time has a far lower limit

_verdicts: OrderedDict[bytes, grammar_trial.Verdict] = OrderedDict()  # agents send the same tools each turn
_one_trial = threading.Lock()  # the plan has room for one


def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> Vocabulary:
    """`vocab_size` is the model's. Ids that the tokenizer lacks have no bytes, and no grammar allows them."""
    added = tokenizer.backend.get_added_tokens_decoder()
    special = [id for id, token in added.items() if token.special and id < vocab_size]
    return Vocabulary(msgspec.msgpack.encode(list(map(tokenizer.token_bytes, range(vocab_size)))), special)


def bounded_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """For `%json`. Its whitespace is bounded, oneOf counts as anyOf, and unknown formats are ignored."""
    return schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE, "lenient": True}}


def json_grammar(schema: dict[str, Any] | None, param: str) -> str:
    """Without a schema, any object."""
    try:
        bounded = bounded_schema({"type": "object"} if schema is None else schema)
        text = json.dumps(bounded, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The JSON schema cannot be used: {error}.", param=param) from None
    grammar, warnings = _checked(f"start: %json {text}", "JSON schema", param)
    ignored = "".join(warning for warning in warnings if warning.startswith("Unimplemented keys"))
    if keywords := [keyword for keyword in _UNENFORCED if f'"{keyword}"' in ignored]:
        raise ApiError(f"The JSON schema has unsupported keywords: {', '.join(keywords)}.", param=param)
    return grammar


def regex_grammar(pattern: str, param: str) -> str:
    """It must match the whole reply. `\\d` is 0 to 9 only."""
    _encoded(pattern, "regex", param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ApiError("The regex cannot be used: it ends in a backslash.", param=param)
    return _checked(f"start: /{regex_to_lark(pattern, 'd') or '()'}/", "regex", param)[0]


def choice_grammar(choices: Sequence[str], param: str) -> str:
    if not choices:
        raise ApiError("The list of choices is empty.", param=param)
    options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    options = options.replace("\x7f", "\\u007f")  # JSON takes this character as it is, and Lark does not
    # One lexeme, since a rule may have only so many alternatives.
    return _checked(f"start: CHOICE\nCHOICE: {options}", "list of choices", param)[0]


def lark_grammar(text: str, param: str) -> str:
    """It may embed `%json {...}` and `<[token id]>`."""
    return _checked(text, "grammar", param)[0]


def _encoded(text: str, kind: str, param: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise ApiError(f"The {kind} has half of a surrogate pair.", param=param) from None
    if len(data) > MAX_GRAMMAR_BYTES:
        sizes = f"it has {len(data):,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}"
        raise ApiError(f"The {kind} is too large: {sizes}.", param=param)
    return data


def _checked(text: str, kind: str, param: str) -> tuple[str, list[str]]:
    """The grammar, and llguidance's warnings about it."""
    data = _encoded(text, kind, param)
    digest = blake2b(data, digest_size=32).digest()
    if (verdict := _verdicts.get(digest)) is None:
        with _one_trial:
            verdict = _verdicts.get(digest) or _try(_OPTIONS.encode() + data)
            _verdicts[digest] = verdict
            if len(_verdicts) > _REMEMBERED:
                _verdicts.popitem(last=False)
    error, warnings, size_bytes = verdict
    if error:
        raise ApiError(f"The {kind} cannot be used: {error}", param=param)
    return grammar_trial.with_note(_OPTIONS + text, size_bytes), warnings


def _try(grammar: bytes) -> grammar_trial.Verdict:
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-S", grammar_trial.__file__],
            input=grammar,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ApiError(f"The grammar could not be checked: {error}.", status=503) from None
    if ended.returncode == 0:
        return msgspec.json.decode(ended.stdout, type=grammar_trial.Verdict)
    causes: dict[int, str] = {
        signal.SIGXCPU: f"compiling it takes more than {grammar_trial.MAX_SECONDS} seconds.",
        signal.SIGABRT: f"compiling it takes more than {format_bytes(grammar_trial.MAX_BYTES)}.",
        signal.SIGSEGV: "it is nested too deeply.",
    }
    if (cause := causes.get(-ended.returncode)) is None:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(f"Checking the grammar ended with status {ended.returncode}. {last_words}", status=503)
    return cause, [], 0
