"""How the served model writes tool calls and thinking, and what follows for one request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.chat.template import ChatTemplate, reserved_variables
from xpu_llm.frontend.chat.template_habits import TemplateHabits
from xpu_llm.frontend.parsing.registry import NO_PARSER, REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.frontend.parsing.reply_parser import ReplyParser
from xpu_llm.frontend.parsing.tools import Tool
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.structured_output.constraints import Constraint, chat_constraint
from xpu_llm.frontend.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reading:
    """How one request's replies are constrained and taken apart. The defaults are a completion's."""

    constraint: Constraint
    parser: Callable[[], ReplyParser] = field(default=partial(ReplyParser, None, (), None, False))
    tools: Sequence[Tool] = ()  # which the parser holds
    markers: Mapping[int, str] = field(default_factory=dict)  # special tokens that the parser must see
    continues: bool = True  # the text goes on from the prompt's, so a space at its start counts
    one_call: bool = False
    shows_thinking: bool = True
    grammar_after: int | None = None
    thinking_budget: int | None = None  # in tokens; then `thinking_end` is put in the model's mouth
    thinking_end: Sequence[int] = ()


class ChatStyle:
    def __init__(
        self,
        tokenizer: Tokenizer,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        default_variables: dict[str, Any] | None = None,
        image_placeholder: str | None = None,
    ) -> None:
        """A parser that is not named follows from the template."""
        variables = default_variables or {}
        if taken := reserved_variables(tokenizer, variables):
            raise InputError(f"--default-chat-template-kwargs may not set {taken[0]}.")
        habits = TemplateHabits(tokenizer, variables, image_placeholder)
        self._tokenizer = tokenizer
        # A model whose own form cannot be read is asked for Hermes'.
        describes_tools = not (habits.takes_tools and (tool_parser or habits.tool_parser))
        self.tool_parser = tool_parser or habits.tool_parser or "hermes"
        self.reasoning_parser = reasoning_parser or habits.reasoning_parser or NO_PARSER
        self._tool_format = TOOL_FORMATS[self.tool_parser]
        self._reasoning = REASONING_FORMATS.get(self.reasoning_parser)
        thinking = self._reasoning or REASONING_FORMATS[habits.reasoning_parser or "qwen3"]
        self._thinking = thinking
        self.template = ChatTemplate(
            tokenizer, habits, self._tool_format, describes_tools, thinking, variables
        )

    def constraint(self, request: ChatRequest) -> Constraint:
        thinking_tokens = list(self._tokenizer.special_tokens(self._thinking.markers))
        return chat_constraint(request, self._tool_format, self._tokenizer.added_token, thinking_tokens)

    def opening(self, request: ChatRequest) -> str:
        """What the prompt gains where a grammar admits only an answer, and no markup before it."""
        has_answer = request.structured_outputs.count or (
            request.answer_schema is not None and not request.callable_tools
        )
        begins = request.add_generation_prompt and not request.continue_final_message
        return self._thinking.before_answer if has_answer and begins else ""

    def reading(self, request: ChatRequest, constraint: Constraint, masked_prompt: str) -> Reading:
        tools, reasoning = request.offered_tools, self._reasoning
        binds = constraint.grammar is not None and not constraint.allows_text
        thinks, grammar_after = reasoning is not None and reasoning.is_open(masked_prompt), None
        if reasoning and thinks and binds:
            grammar_after = self._tokenizer.added_token(reasoning.end)
            thinks = grammar_after is not None  # or the grammar binds at once, and all is the answer
        markers = [
            *(self._tool_format.markers if tools else ()),
            *(self._thinking.markers if reasoning else ()),
        ]
        has_budget = reasoning and request.thinking_token_budget >= 0 and (thinks or not binds)
        return Reading(
            constraint,
            partial(ReplyParser, self._tool_format if tools else None, tools, reasoning, thinks),
            tools,
            self._tokenizer.special_tokens(markers) if request.skip_special_tokens else {},
            continues=request.continue_final_message or not request.add_generation_prompt or binds,
            one_call=not request.parallel_tool_calls,
            shows_thinking=request.include_reasoning,
            grammar_after=grammar_after,
            thinking_budget=request.thinking_token_budget if has_budget else None,
            thinking_end=self._thinking_end() if has_budget else (),
        )

    def _thinking_end(self) -> list[int]:
        return self._tokenizer.backend.encode(self._thinking.end, add_special_tokens=False).ids
