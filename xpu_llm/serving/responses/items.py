"""The items of a response's output, each with the events that open, extend and close it."""

import uuid
from abc import ABC, abstractmethod

from xpu_llm.serving.renderer import Json, new_call_id
from xpu_llm.serving.responses.tools import Callee, as_free_text


class OutputItem(ABC):
    id_prefix: str

    def __init__(self, index: int) -> None:
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._status = "in_progress"
        self._text = ""

    def json(self) -> Json:
        return {"id": self._id, "status": self._status, **self._fields()}

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.json()}]

    def extend(self, text: str) -> list[Json]:
        self._text += text
        return self._extended(text)

    def close(self, status: str) -> list[Json]:
        self._status = status
        done = {"type": "response.output_item.done", "output_index": self._index, "item": self.json()}
        return [*self._closed(), done]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _extended(self, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self) -> list[Json]: ...


class _TextItem(OutputItem):
    """It has one content part, which the event after its own adds."""

    part_type: str

    def open(self) -> list[Json]:
        return [*super().open(), self._event("content_part.added", content_index=0, part=self._part())]

    def _content(self) -> list[Json]:
        return [] if self._status == "in_progress" else [self._part()]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._text}

    def _text_event(self, kind: str, **fields: object) -> Json:
        return self._event(f"{self.part_type}.{kind}", content_index=0, **fields)

    def _extended(self, text: str) -> list[Json]:
        return [self._text_event("delta", delta=text)]

    def _closed(self) -> list[Json]:
        return [
            self._text_event("done", text=self._text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]


class Message(_TextItem):
    id_prefix = "msg"
    part_type = "output_text"

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _text_event(self, kind: str, **fields: object) -> Json:
        return super()._text_event(kind, **fields, logprobs=[])


class Thought(_TextItem):
    id_prefix = "rs"
    part_type = "reasoning_text"

    def _fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class FunctionCall(OutputItem):
    id_prefix = "fc"

    def __init__(self, index: int, callee: Callee) -> None:
        super().__init__(index)
        self._names = {"call_id": new_call_id(), "name": callee.name}
        if callee.namespace:
            self._names["namespace"] = callee.namespace

    def _fields(self) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._text}

    def _extended(self, text: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=text)]

    def _closed(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._names["name"], arguments=self._text)]


class CustomCall(FunctionCall):
    """The model writes the input inside JSON, so it is sent when that is whole."""

    id_prefix = "ctc"

    def _fields(self) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": as_free_text(self._text)}

    def _extended(self, text: str) -> list[Json]:
        return []

    def _closed(self) -> list[Json]:
        input = as_free_text(self._text)
        return [
            self._event("custom_tool_call_input.delta", delta=input),
            self._event("custom_tool_call_input.done", input=input),
        ]
