"""A response as it grows: its numbered events, and its state after each."""

import time
import uuid
from itertools import count

import msgspec

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.parsing.parts import Call, Content, Part, Reasoning
from xpu_llm.serving.http.errors import error_body
from xpu_llm.serving.json_writing import json_bytes
from xpu_llm.serving.renderer import Json
from xpu_llm.serving.responses.items import CustomCall, FunctionCall, Message, OutputItem, Thought
from xpu_llm.serving.responses.tools import Callee

_SETTINGS_COPIES = 2  # one is in the event that is being sent


class ResponseEvents:
    def __init__(self, model_name: str, settings: Json, callees: dict[str, Callee]) -> None:
        self._callees = callees
        self._items: list[OutputItem] = []
        self._numbers = count()
        # A fraction of their size as objects, which counts in a queue.
        self._settings = {name: msgspec.Raw(json_bytes(value)) for name, value in settings.items()}
        self.held_bytes = _SETTINGS_COPIES * sum(map(len, self._settings.values()))
        self._fields: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def response(self) -> Json:
        return {**self._fields, **self._settings, "output": [item.json() for item in self._items]}

    def begin(self) -> list[Json]:
        return self._numbered([self._state("created"), self._state("in_progress")])

    def add(self, part: Part) -> list[Json]:
        index = len(self._items)
        if isinstance(part, Call):
            callee = self._callees.get(part.name, Callee(part.name))
            return self._numbered(
                self._open((CustomCall if callee.is_custom else FunctionCall)(index, callee))
            )
        events = []
        if isinstance(part, Content | Reasoning):
            kind = Message if isinstance(part, Content) else Thought
            if not (self._items and isinstance(self._items[-1], kind)):
                events = self._open(kind(index))
        return self._numbered(events + self._items[-1].extend(part.text))

    def end(self, usage: Json, is_cut_off: bool) -> list[Json]:
        status = "incomplete" if is_cut_off else "completed"
        events = [] if self._items else self._open(Message(0))
        events += self._items[-1].close(status)
        self._fields |= {"status": status, "usage": usage}
        if is_cut_off:
            self._fields["incomplete_details"] = {"reason": "max_output_tokens"}
        return self._numbered([*events, self._state(status)])

    def fail(self, error: ApiError) -> list[Json]:
        """OpenAI's client raises at the first event's `error`. Codex reads the second."""
        cause = {"code": error.code or "server_error", "message": str(error)}
        self._fields |= {"status": "failed", "error": cause}
        event = {"type": "error", **cause, "param": error.param, "error": error_body(error)["error"]}
        return self._numbered([event, self._state("failed")])

    def _open(self, item: OutputItem) -> list[Json]:
        closing = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return closing + item.open()

    def _state(self, kind: str) -> Json:
        return {"type": f"response.{kind}", "response": self.response()}

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]
