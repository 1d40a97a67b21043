"""The grammar that a request's output format and tools ask for, and what must be checked after it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.parsing.lark import TokenOf, json_rule, marked
from xpu_llm.frontend.parsing.tool_format import ToolFormat
from xpu_llm.frontend.parsing.tools import Schema, Tool
from xpu_llm.frontend.protocol.output_format import OutputFormat
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.structured_output.grammars import is_exact, json_grammar, lark_grammar, rewritten
from xpu_llm.frontend.structured_output.schemas import Rewritten, bounded_schema

_ANY_ARGUMENTS = {"type": "object"}


@dataclass(frozen=True)
class Constraint:
    grammar: str | None = None
    allows_text: bool = False  # it binds only calls, so the model may think under it
    # Schemas that the grammar does not enforce exactly: the answer's, and the tools' by name.
    answer_check: Schema | None = None
    call_checks: Mapping[str, Schema] = field(default_factory=dict)


def answer_constraint(request: OutputFormat) -> Constraint:
    if (schema := request.answer_schema) is None:
        return Constraint(request.text_grammar())
    grammar = json_grammar(schema, request.output_param)
    return Constraint(grammar, answer_check=None if is_exact(grammar) else schema)


def chat_constraint(
    request: ChatRequest, tool_format: ToolFormat, token_of: TokenOf, thinking_tokens: Sequence[int]
) -> Constraint:
    tools, answer = request.callable_tools, answer_constraint(request)
    is_free = answer.grammar is None and not request.forces_call
    if request.structured_outputs.count and request.forces_call:
        raise ApiError(
            "Give either structured_outputs or a tool_choice that forces a call.", param="tool_choice"
        )
    if request.structured_outputs.count:  # it alone says what is written
        strict = {tool.name: tool.parameters for tool in tools if tool.strict}
        return Constraint(answer.grammar, False, answer.answer_check, strict)
    if not any(tool.strict or not is_free for tool in tools):
        return answer
    schemas = _rewritten_schemas([tool for tool in tools if tool.strict or not is_free], len(tools))
    bound = [Tool(t.name, "", schemas[t.name].schema if t.name in schemas else _ANY_ARGUMENTS) for t in tools]
    several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
    if is_free:
        text = tool_format.free_grammar(bound, token_of, bounded_schema, thinking_tokens)
    else:
        text = tool_format.grammar(bound, several, token_of, bounded_schema)
    if may_answer := request.answer_schema is not None and not request.forces_call:
        schema = rewritten(request.answer_schema or {}, request.output_param).schema
        text = _or_answer(text, marked(token_of, *tool_format.before_answer), schema)
    grammar = lark_grammar(text, "tools")
    checks = {
        tool.name: tool.parameters
        for tool in tools
        if (own := schemas.get(tool.name))
        and (own.unenforced or (own.may_be_inexact and not is_exact(grammar)))
    }
    return Constraint(grammar, is_free, answer.answer_check if may_answer else None, checks)


def _rewritten_schemas(tools: Sequence[Tool], offered: int) -> dict[str, Rewritten]:
    """One tool that cannot be enforced must not keep an agent from its others. Its calls are checked."""
    schemas = {tool.name: rewritten(tool.parameters, "tools", may_be_checked_later=True) for tool in tools}
    if len(tools) == offered and all(schema.unenforced for schema in schemas.values()):
        name, keywords = tools[0].name, ", ".join(sorted(schemas[tools[0].name].unenforced))
        raise ApiError(
            f"The schema of the tool {name!r} has unsupported keywords: {keywords}.", param="tools"
        )
    return schemas


def _or_answer(calls: str, opening: str, answer: Schema) -> str:
    """An agent asks for its last answer's format in every turn, and must still be able to call."""
    calls = re.sub(r"(?m)^start:", "some_calls:", calls)
    rules = f"start: some_calls | {opening} the_answer", json_rule("the_answer", answer, bounded_schema)
    return "\n".join([calls, *rules])
