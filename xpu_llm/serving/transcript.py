"""Folds an agent's history, which comes in loose items or blocks, into the turns that chat templates take."""

import json
from dataclasses import dataclass, field
from itertools import pairwise

from xpu_llm.frontend.protocol.media import LEFT_OUT, between
from xpu_llm.serving.renderer import Json

_OPAQUE_KEYS = frozenset(
    ("type", "id", "call_id", "tool_use_id", "status", "caller", "cache_control", "citations", "signature")
)


def readable(value: object) -> object:
    """What a model can use of an item that a vendor's own tool has left in a history."""
    if isinstance(value, list):
        return list(map(readable, value))
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64" or "image_url" in value:
        return LEFT_OUT
    return {
        key: readable(item)
        for key, item in value.items()
        if key not in _OPAQUE_KEYS and "encrypted" not in key and item not in (None, [])
    }


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        extras = {
            "reasoning_content": "\n\n".join(self.thoughts),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        texts = list(filter(None, self.texts))
        content = "".join([*texts[:1], *(between(*pair, "\n\n") + pair[1] for pair in pairwise(texts))])
        return {"role": self.role, "content": content} | {k: v for k, v in extras.items() if v}


class Transcript:
    """Neighbours of one role are joined, since many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def say(self, role: str, text: str) -> None:
        if role not in ("system", "developer"):
            self._turn(role).texts.append(text)
        elif text:
            # Templates take instructions only at the start. Moving later ones there would change
            # the prompt's beginning at every turn, and no prefix could be reused.
            last = self._turns[-1].role if self._turns else "system"
            self._turn("user" if last == "assistant" else last).texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": id, "type": "function", "function": function})

    def result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", [text], call_id=call_id))

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]
