"""How one family of models writes tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from xpu_llm.frontend.parsing import lark
from xpu_llm.frontend.parsing.cursor import Waits
from xpu_llm.frontend.parsing.json_text import dumps
from xpu_llm.frontend.parsing.lark import Embed, TokenOf
from xpu_llm.frontend.parsing.reply import Reply
from xpu_llm.frontend.parsing.tools import Tool

Calls = Sequence[tuple[str, dict[str, Any]]]


class ToolFormat(ABC):
    markers: tuple[str, ...]  # may be special tokens, and must stay in the decoded text
    ends_thinking: tuple[str, ...] = ()  # beginnings of a call that count even inside thinking
    before_answer: tuple[str, ...] = ()  # the markup with which its models begin one

    @abstractmethod
    def read(self, reply: Reply) -> Waits[None]:
        """Reads content and calls until the reply ends."""

    @abstractmethod
    def grammar(self, tools: Sequence[Tool], several: bool, token_of: TokenOf, embed: Embed) -> str:
        """An llguidance grammar that forces a valid call, or with `several` one or more.

        `token_of` gives the id of a marker that is one added token. Each schema passes through `embed`.
        """

    @abstractmethod
    def free_grammar(
        self, tools: Sequence[Tool], token_of: TokenOf, embed: Embed, between: Sequence[int]
    ) -> str:
        """One that allows any text, and the special tokens `between`, but no call that is not valid."""

    @abstractmethod
    def written_calls(self, calls: Calls) -> str:
        """Earlier calls, as the model would write them."""

    def written_result(self, text: str) -> str:
        return f"<tool_response>\n{text}\n</tool_response>"

    def instructions(self, tools: Sequence[Tool]) -> str:
        """For the system message, where the chat template has no place for tools."""
        described = "\n".join(
            dumps({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
            for tool in tools
        )
        example = self.written_calls([("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
        return (
            f"You can call these functions:\n<tools>\n{described}\n</tools>\n\n"
            f"Write each call in exactly this form:\n{example}\n\n"
            "The result comes in the next message. If no function helps, answer in plain text."
        )


class MarkedFormat(ToolFormat):
    """One whose calls begin with a marker. Its two grammars follow from what comes after that."""

    opening: str
    between_calls: str | None = "\n"  # None: all calls follow one marker

    @abstractmethod
    def body_rules(self, tools: Sequence[Tool], several: bool, token_of: TokenOf, embed: Embed) -> list[str]:
        """The rule `body`."""

    def grammar(self, tools: Sequence[Tool], several: bool, token_of: TokenOf, embed: Embed) -> str:
        calls = lark.repeated(
            "tagged",
            lark.marked(token_of, self.between_calls or ""),
            several and self.between_calls is not None,
        )
        rules = [f"start: {calls}", f"tagged: {lark.marker(self.opening, token_of)} body"]
        return "\n".join([*rules, *self.body_rules(tools, several, token_of, embed)])

    def free_grammar(
        self, tools: Sequence[Tool], token_of: TokenOf, embed: Embed, between: Sequence[int]
    ) -> str:
        rules = lark.text_or_calls({self.opening: "body"}, token_of, between)
        return "\n".join([*rules, *self.body_rules(tools, True, token_of, embed)])
