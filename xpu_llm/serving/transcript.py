"""Folds an agent's history, which comes in loose items or blocks, into the turns that chat templates take."""

from dataclasses import dataclass, field

from xpu_llm.serving.renderer import Json

# Refusing a tool's result would end the conversation, since the agent sends it again with every request.
LEFT_OUT = "[Left out: an image or a file, which this model cannot read.]"
TEXT_ONLY = "this server reads text only, and no images, audio or files"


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
        content = "\n\n".join(filter(None, self.texts))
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
