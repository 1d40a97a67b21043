"""From a body's bytes to a checked request, in bounded memory."""

import json
from itertools import accumulate
from typing import TypeVar

from pydantic import ValidationError

from xpu_llm.frontend.errors import ApiError, context_exceeded
from xpu_llm.frontend.protocol.body import Body

_Request = TypeVar("_Request", bound=Body)

NOT_JSON = "The body must be a JSON object, sent with 'Content-Type: application/json'."
_MAX_NESTING = 128
# A few bytes of JSON become hundreds in memory. Each weight is about the bytes that one then takes.
_WEIGHTS = {b"{": 1000, b"[": 300, b":": 250, b",": 60}
_MOST_WEIGHT, _MOST_WEIGHT_PER_TOKEN = 18_000_000, 700
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
_SLICE_BYTES = 1 << 16


def decoded(kind: type[_Request], body: bytearray, context: int) -> _Request:
    _check_structure(body, context)
    try:
        values = json.loads(body) if body else None
    except json.JSONDecodeError as error:
        raise ApiError(f"The body is not valid JSON: {error.msg} at character {error.pos}.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(NOT_JSON)
    return validated(kind, values)


def validated(kind: type[_Request], values: dict[str, object]) -> _Request:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_context=False, include_input=False)[0]
    param, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    raise ApiError(f"{param or 'Invalid request'}: {message}.", param=param or None)


def _check_structure(body: bytearray, context: int) -> None:
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    structure, quotes = bytearray(), 0
    for start in range(0, len(marks), _SLICE_BYTES):
        pieces = bytes(marks[start : start + _SLICE_BYTES]).split(b'"')
        structure += b"".join(pieces[quotes % 2 :: 2])  # those outside strings
        quotes += len(pieces) - 1
    # Templates, schemas and parsers all recurse.
    depths = accumulate(memoryview(structure.translate(_DEPTH_CHANGES, b":,")).cast("b"))
    if max(depths, default=0) > _MAX_NESTING:
        raise ApiError(f"The body is nested more than {_MAX_NESTING} levels deep.")
    weight = sum(weight * structure.count(mark) for mark, weight in _WEIGHTS.items())
    if weight > _MOST_WEIGHT + _MOST_WEIGHT_PER_TOKEN * context:
        detail = f"the request has {structure.count(b',') + 1} JSON values, which is too many to read"
        raise context_exceeded(context, detail, "prompt")
