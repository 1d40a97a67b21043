"""The fields of a request that make a chat's prompt."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.protocol.body import Body, Items, give
from xpu_llm.frontend.protocol.messages import ChatMessage

MAX_TOOLS = 512


class FunctionName(Body):
    name: Annotated[str, Field(min_length=1, max_length=256)]


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        give(values, "parameters", values.get("input_schema"), "input_schema")
        return values


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: Function
    strict: bool = False  # where some clients put it


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        """As the Responses API names one."""
        return {"function": {"name": values["name"]}} | values if "name" in values else values


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool]


class Conversation(Body):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Annotated[Items[ToolDefinition], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    allowed_tools: AllowedTools | None = None  # from a tool_choice of that type
    documents: Items[dict[str, Any]] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a template writes its own
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(choice := values.get("tool_choice"), dict) and choice.get("type") == "allowed_tools":
            values["allowed_tools"], values["tool_choice"] = choice.get("allowed_tools", choice), "auto"
        if choice == "none":
            values["tools"] = []
        _respell_thinking(values)
        return super().respelled(values)

    @model_validator(mode="after")
    def _can_be_chosen(self) -> "Conversation":
        if allowed := self.allowed_tools:
            names = {tool.function.name for tool in allowed.tools}
            if unknown := sorted(names - {tool.function.name for tool in self.tools}):
                raise ValueError(f"tool_choice allows {unknown[0]!r}, but tools has none such")
            self.tools = [tool for tool in self.tools if tool.function.name in names]
            self.tool_choice = allowed.mode
        if self.forces_call and not self.callable_tools:
            wanted = "a tool" if isinstance(self.tool_choice, str) else repr(self.tool_choice.function.name)
            raise ValueError(f"tool_choice asks for {wanted}, but tools has none such")
        return self

    @property
    def offered_tools(self) -> list[Tool]:
        functions = ((tool.function, tool.strict) for tool in self.tools)
        return [Tool(f.name, f.description, f.parameters, f.strict or strict) for f, strict in functions]

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        return [
            tool
            for tool in self.offered_tools
            if isinstance(choice, str) or tool.name == choice.function.name
        ]

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")


def _respell_thinking(values: dict[str, Any]) -> None:
    """Ollama's `think` is a switch or a level. `thinking` is Anthropic's, and `reasoning` OpenAI's."""
    think, thinking, reasoning = (values.get(name) for name in ("think", "thinking", "reasoning"))
    switches = [values.get("enable_thinking"), think, thinking]
    give(values, "reasoning_effort", think if isinstance(think, str) else None, "think")
    if isinstance(thinking, dict) and "type" in thinking:
        switches.append(thinking["type"] not in ("disabled", "between_tools"))
    if isinstance(reasoning, dict):
        give(values, "reasoning_effort", reasoning.get("effort"), "reasoning.effort")
        switches.append(reasoning.get("enabled"))
    is_on = next((switch for switch in switches if isinstance(switch, bool)), None)
    if is_on is not None and isinstance(variables := values.get("chat_template_kwargs", {}), dict):
        values["chat_template_kwargs"] = {"enable_thinking": is_on} | variables
