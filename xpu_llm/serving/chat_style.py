"""How the served model writes tool calls and thinking, and what follows for one request."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from xpu_llm.serving.chat_template import ChatTemplate
from xpu_llm.serving.errors import ApiError
from xpu_llm.serving.grammars import bounded_schema, lark_grammar
from xpu_llm.serving.parsing.registry import REASONING_FORMATS, TOOL_FORMATS
from xpu_llm.serving.parsing.reply_parser import ReplyParser
from xpu_llm.serving.protocol import ChatRequest
from xpu_llm.serving.tokenizer import Prompt, Tokenizer


@dataclass(frozen=True)
class Reading:
    """How one request's replies are constrained and taken apart."""

    parser: Callable[[], ReplyParser]
    markers: Mapping[int, str]  # special tokens that the parser must see
    one_call: bool
    grammar: str | None
    grammar_after: int | None


class ChatStyle:
    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> None:
        """Without a tool parser, only calls that a request forces are read."""
        self._tokenizer = tokenizer
        self._reads_free_calls = tool_parser is not None
        self._tool_format = TOOL_FORMATS[tool_parser or "hermes"]
        self._reasoning = REASONING_FORMATS[reasoning_parser] if reasoning_parser else None
        self.template = ChatTemplate(tokenizer, self._tool_format)

    def reading(self, request: ChatRequest, prompt: Prompt) -> Reading:
        tools, reasoning = request.offered_tools, self._reasoning
        if tools and not (request.forces_call or self._reads_free_calls):
            raise ApiError(
                'For tool_choice "auto", start the server with --enable-auto-tool-choice and '
                f"--tool-call-parser, one of {', '.join(TOOL_FORMATS)}.",
                param="tool_choice",
            )
        grammar, grammar_after = self._grammar(request), None
        thinks = reasoning is not None and reasoning.is_open(prompt.text or "")
        if reasoning and thinks and grammar is not None:
            grammar_after = self._tokenizer.added_token(reasoning.end)
            thinks = grammar_after is not None  # or the grammar binds at once, and all is the answer
        markers = [
            *(self._tool_format.markers if tools else ()),
            *((reasoning.start, reasoning.end) if reasoning else ()),
        ]
        return Reading(
            partial(ReplyParser, self._tool_format if tools else None, tools, reasoning, thinks),
            self._tokenizer.special_tokens(markers) if request.skip_special_tokens else {},
            not request.parallel_tool_calls,
            grammar,
            grammar_after,
        )

    def _grammar(self, request: ChatRequest) -> str | None:
        answer = request.response_format.answer_schema
        if not (request.forces_call or (request.tools and answer is not None)):
            return request.output_grammar()
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        calls = self._tool_format.grammar(
            request.callable_tools, several, self._tokenizer.added_token, bounded_schema
        )
        if request.forces_call or answer is None:
            return lark_grammar(calls, "tools")
        # An agent asks for its last answer's format in every turn, and must still be able to call.
        request.output_grammar()  # so that a fault of the schema is named as such
        calls = re.sub(r"(?m)^start:", "some_calls:", calls)
        either = f"start: some_calls | the_answer\nthe_answer: %json {json.dumps(bounded_schema(answer))}"
        return lark_grammar(f"{calls}\n{either}", "tools")
