"""Grammars for structured output, in llguidance's Lark syntax, checked before an engine sees them.

The functions that take a `param` block while they check, so call them on a worker thread.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from xpu_llm.base.sizes import format_bytes
from xpu_llm.engine import grammar_trial
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.lean_loading import return_freed_memory
from xpu_llm.frontend.pacing import go_on
from xpu_llm.frontend.structured_output.gbnf import as_lark, is_gbnf
from xpu_llm.frontend.structured_output.schemas import Rewritten, bounded_schema
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import Vocabulary
from xpu_llm.memory.reserves import LARGEST_GRAMMAR_BYTES

MAX_GRAMMAR_BYTES = 1 << 20

# Or llguidance forces its own tokens for fixed text, and walks to the end of that text however long it is.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_INEXACT = "\n# inexact"
_REMEMBERED = 256
_TRIAL_SECONDS = 60  # its processor time has a far lower limit
_POLL_SECONDS = 0.05
_QUICK_GBNF_CHARACTERS = 4096

_verdicts: OrderedDict[bytes, grammar_trial.Verdict] = OrderedDict()  # agents send the same tools each turn
_one_trial = threading.Lock()  # the plan has room for one


def vocabulary_of(tokenizer: Tokenizer, vocab_size: int) -> Vocabulary:
    """`vocab_size` is the model's. Ids that the tokenizer lacks have no bytes, and no grammar allows them."""
    added = tokenizer.backend.get_added_tokens_decoder()
    special = [id for id, token in added.items() if token.special and id < vocab_size]
    return Vocabulary(msgspec.msgpack.encode(list(map(tokenizer.token_bytes, range(vocab_size)))), special)


def rewritten(schema: dict[str, Any], param: str, may_be_checked_later: bool = False) -> Rewritten:
    try:
        result = Rewritten(schema)
    except ValueError as error:
        raise ApiError(f"The JSON schema cannot be used: {error}.", param=param) from None
    if result.unenforced and not may_be_checked_later:
        keywords = ", ".join(sorted(result.unenforced))
        raise ApiError(f"The JSON schema has unsupported keywords: {keywords}.", param=param)
    return result


def json_grammar(schema: dict[str, Any], param: str) -> str:
    try:
        bounded = bounded_schema(rewritten(schema, param).schema)
        text = json.dumps(bounded, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The JSON schema cannot be used: {error}.", param=param) from None
    return _checked(f"start: %json {text}", "JSON schema", param)


def regex_grammar(pattern: str, param: str) -> str:
    """It must match the whole reply. `\\d` is 0 to 9 only."""
    _encoded(pattern, "regex", param)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ApiError("The regex cannot be used: it ends in a backslash.", param=param)
    return _checked(f"start: /{regex_to_lark(pattern, 'd') or '()'}/", "regex", param)


def choice_grammar(choices: Sequence[str], param: str) -> str:
    if not choices:
        raise ApiError("The list of choices is empty.", param=param)
    options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    options = options.replace("\x7f", "\\u007f")  # JSON takes this character as it is, and Lark does not
    # One lexeme, since a rule may have only so many alternatives.
    return _checked(f"start: CHOICE\nCHOICE: {options}", "list of choices", param)


def written_grammar(text: str, param: str) -> str:
    """A client's own, in Lark or in llama.cpp's GBNF."""
    _encoded(text, "grammar", param)
    go_on(slowly=len(text) > _QUICK_GBNF_CHARACTERS)
    try:
        text = as_lark(text) if is_gbnf(text) else any_to_lark(text)
    except Exception as error:  # its parser raises no type of its own
        raise ApiError(
            f"The grammar is neither Lark with a start rule nor GBNF: {error}", param=param
        ) from None
    if not is_exact(grammar := lark_grammar(text, param)):
        raise ApiError("The grammar has a JSON schema that cannot be enforced exactly.", param=param)
    return grammar


def lark_grammar(text: str, param: str) -> str:
    """It may embed `%json {...}` and `<[token id]>`."""
    return _checked(text, "grammar", param)


def is_exact(grammar: str) -> bool:
    """If not, it admits more than its schemas do, and a reply must still be checked against them."""
    return not grammar.endswith(_INEXACT)


def check_replies(pairs: Sequence[tuple[dict[str, Any], str]]) -> None:
    """Each is a schema that its grammar does not enforce exactly, and the JSON that the model wrote."""
    with _one_trial:
        status, output, _ = _run(Path(__file__).with_name("schema_check.py"), json.dumps(pairs).encode())
    if fault := "checking it takes too much time or memory" if status else output.decode(errors="replace"):
        raise ApiError(
            f"What the model wrote does not satisfy the schema: {fault}. That part of the schema cannot be "
            "enforced while the reply is written. Try again, or simplify it.",
            code="schema_not_satisfied",
        )


def _encoded(text: str, kind: str, param: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise ApiError(f"The {kind} has half of a surrogate pair.", param=param) from None
    if len(data) > MAX_GRAMMAR_BYTES:
        sizes = f"it has {len(data):,} bytes, and the limit is {MAX_GRAMMAR_BYTES:,}"
        raise ApiError(f"The {kind} is too large: {sizes}.", param=param)
    return data


def _checked(text: str, kind: str, param: str) -> str:
    data = _encoded(text, kind, param)
    digest = blake2b(data, digest_size=32).digest()
    if (verdict := _verdicts.get(digest)) is None:
        go_on(slowly=True)
        with _one_trial:
            verdict = _verdicts.get(digest) or _try(_OPTIONS.encode() + data)
            _verdicts[digest] = verdict
            if len(_verdicts) > _REMEMBERED:
                _verdicts.popitem(last=False)
    error, has_exact_schemas, size_bytes = verdict
    if size_bytes > LARGEST_GRAMMAR_BYTES:
        error = (
            f"it takes {format_bytes(size_bytes)}, and the limit is {format_bytes(LARGEST_GRAMMAR_BYTES)}."
        )
    if error:
        raise ApiError(f"The {kind} cannot be used: {error}", param=param)
    return grammar_trial.with_note(_OPTIONS + text + ("" if has_exact_schemas else _INEXACT), size_bytes)


def _try(grammar: bytes) -> grammar_trial.Verdict:
    status, output, errors = _run(Path(grammar_trial.__file__), grammar)
    if status == 0:
        return msgspec.json.decode(output, type=grammar_trial.Verdict)
    too_large = f"compiling it takes more than {format_bytes(grammar_trial.MAX_BYTES)}."
    causes: dict[int, str] = {
        signal.SIGXCPU: f"compiling it takes more than {grammar_trial.MAX_SECONDS} seconds.",
        signal.SIGABRT: too_large,
        signal.SIGSEGV: "it is nested too deeply.",
    }
    if (cause := too_large if b"MemoryError" in errors else causes.get(-status)) is None:
        last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ApiError(f"Checking the grammar ended with status {status}. {last_words}", status=503)
    return cause, True, 0


def _run(script: Path, given: bytes) -> tuple[int, bytes, bytes]:
    """Its exit status, output and errors. It is ended if the client leaves."""
    return_freed_memory()  # the plan has room for parsing or for this, not for both
    command, pipe = [sys.executable, "-P", "-S", str(script)], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"}
    deadline = time.monotonic() + _TRIAL_SECONDS
    try:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as process:
            try:
                assert process.stdin is not None
                process.stdin.write(given)
                while time.monotonic() < deadline:
                    go_on()
                    with suppress(subprocess.TimeoutExpired):
                        output, errors = process.communicate(timeout=_POLL_SECONDS)
                        return process.returncode, output, errors
                raise TimeoutError(f"no answer in {_TRIAL_SECONDS} seconds")
            finally:
                process.kill()
    except OSError as error:
        raise ApiError(f"The grammar could not be checked: {error}.", status=503) from None
