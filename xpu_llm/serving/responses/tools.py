"""Presents the client's tools to the model as plain functions, and finds them again by that name."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from xpu_llm.frontend.errors import ApiError
from xpu_llm.serving.responses.protocol import ResponsesRequest, Tool, ToolChoice, ToolsItem

Json = dict[str, Any]

# A custom tool takes free text, which models are trained to write only as a function's argument.
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def as_arguments(free_text: str) -> str:
    return json.dumps({"input": free_text}, ensure_ascii=False)


def as_free_text(arguments: str) -> str:
    """If the model wrote something else, the tool gets that, and can say what is wrong with it."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])["input"]
    except (msgspec.DecodeError, UnicodeError, KeyError):
        return arguments


class Toolbox:
    """Tools that OpenAI would run itself, such as web search, are skipped."""

    def __init__(self, request: ResponsesRequest) -> None:
        self.callees: dict[str, Callee] = {}
        self._functions: dict[str, Json] = {}
        added = [tool for item in request.input if isinstance(item, ToolsItem) for tool in item.tools]
        for tool in (*request.tools, *added):
            self._add(tool, None)
            for member in tool.tools or ():
                self._add(member, tool.name)

    def chat_fields(self, choice: ToolChoice) -> Json:
        names = list(self._functions)
        chosen: str | Json = choice.type
        if choice.type == "allowed_tools":
            allowed = {function_name(tool.name or "", tool.namespace) for tool in choice.tools or ()}
            names, chosen = [name for name in names if name in allowed], choice.mode or "auto"
        elif choice.type in ("function", "custom"):
            name = function_name(choice.name or "", choice.namespace)
            chosen = {"type": "function", "function": {"name": name}}
        if names:
            tools = [{"type": "function", "function": self._functions[name]} for name in names]
            return {"tools": tools, "tool_choice": chosen}
        if chosen not in ("auto", "none"):
            raise ApiError(
                "tool_choice demands a call, but there is no function to call.", param="tool_choice"
            )
        return {}

    def _add(self, tool: Tool, namespace: str | None) -> None:
        if tool.name is None or tool.type not in ("function", "custom"):
            return
        name, description, parameters = function_name(tool.name, namespace), tool.description, tool.parameters
        if tool.type == "custom":
            parameters = _FREE_TEXT
            if grammar := (tool.format or {}).get("definition"):
                description = f"{description or ''}\n\nThe input follows this grammar:\n{grammar}".lstrip()
        function = {"name": name, "description": description, "parameters": parameters}
        self._functions[name] = function | {"strict": tool.strict}
        self.callees[name] = Callee(tool.name, namespace, tool.type == "custom")
