"""The prompt in which a decoder is asked whether a document answers a query."""

import re

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.control_tokens import ChatText, Mask
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pacing import bounded_template
from xpu_llm.frontend.tokenizer import Tokenizer

# Qwen3's rerankers were trained on these words, which their checkpoints need not hold.
_QWEN_OPENING = "<|im_start|>system"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    f"{_QWEN_OPENING}\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_SAMPLE = "A sample document"


class ScorePrompt:
    def __init__(self, tokenizer: Tokenizer, instruction: str, has_template: bool) -> None:
        self._tokenizer, self._instruction, self._has_template = tokenizer, instruction, has_template
        try:
            self._empty = self._rendered("", "", instruction)
            _, found, ending = self._rendered("A query", _SAMPLE, instruction).rpartition(_SAMPLE)
        except ApiError as error:
            raise InputError(f"The template for scoring cannot be used. {error}") from None
        if not found:
            raise InputError('The template for scoring must write the message whose role is "document".')
        self.ending: list[int] = tokenizer.backend.encode(ending, add_special_tokens=False).ids

    @classmethod
    def of(cls, tokenizer: Tokenizer, instruction: str, is_template_given: bool) -> "ScorePrompt | None":
        """None if the model takes the two texts as they are. A template for chats is of no use here."""
        has_roles = re.search("[\"']document[\"']", tokenizer.templates.get("default", ""))
        if (has_template := is_template_given or bool(has_roles)) or tokenizer.added_token(
            "<|im_start|>"
        ) is not None:
            return cls(tokenizer, instruction, has_template)
        return None

    def own_bytes(self, instruction: str | None) -> int:
        return len((self._empty + (instruction or "")).encode(errors="replace"))

    def text(self, query: str, document: str, instruction: str | None) -> str | ChatText:
        if query.startswith(_QWEN_OPENING):  # scripts for vLLM write the whole prompt themselves
            return query + document
        given = [query, document, instruction or self._instruction]
        mask = Mask(self._tokenizer.control_tokens.signs, given, self._empty)
        return mask.lifted(self._rendered(*mask.over(given)))

    def _rendered(self, query: str, document: str, instruction: str) -> str:
        if not self._has_template:
            return _QWEN_PROMPT.format(instruction or _QWEN_INSTRUCTION, query, document)
        contents = ({"system": instruction} if instruction else {}) | {"query": query, "document": document}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        with bounded_template(seconds=1, text_bytes=16 * (len(query) + len(document))):
            return self._tokenizer.render_chat(messages, add_generation_prompt=True)
