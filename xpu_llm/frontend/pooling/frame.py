"""The prompt that some decoders want around a text, or around a query and a document."""

import json
import re
from collections.abc import Sequence

from xpu_llm.base.errors import InputError
from xpu_llm.frontend.control_tokens import ChatText, Mask
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.pacing import bounded_template
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.spec.pooling import PoolingSpec

# Qwen3's rerankers were trained on these words, which their checkpoints need not hold.
_QWEN_OPENING = "<|im_start|>system"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_PROMPT = (
    f"{_QWEN_OPENING}\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_SAMPLE = "A sample text"
_COPIES_BYTES_PER_CHARACTER = 16


class Frame:
    def __init__(self, tokenizer: Tokenizer, spec: PoolingSpec, has_template: bool) -> None:
        self._tokenizer, self._has_template = tokenizer, has_template
        self._instruction, self._variables = spec.prompt, json.loads(spec.template_variables)
        self._roles = ("query", "document") if spec.is_cross_encoder else ("user",)
        try:
            self._sample = self._rendered(spec.prompt, *[_SAMPLE] * len(self._roles))
        except ApiError as error:
            raise InputError(f"The template around this model's inputs cannot be used. {error}") from None
        if self._sample.count(_SAMPLE) < len(self._roles):
            roles = " and ".join(self._roles)
            raise InputError(f"The template around this model's inputs must write the roles {roles}.")
        ending = self._sample.rpartition(_SAMPLE)[2]
        self.ending: list[int] = tokenizer.backend.encode(ending, add_special_tokens=False).ids

    @classmethod
    def of(cls, tokenizer: Tokenizer, spec: PoolingSpec, is_template_given: bool) -> "Frame | None":
        """None if the model takes texts as they are. Most decoders have a chat template, and never use it."""
        if spec.uses_template or (is_template_given and spec.is_cross_encoder):
            return cls(tokenizer, spec, has_template=True)
        if spec.uses_template is False or spec.is_encoder or not spec.is_cross_encoder:
            return None
        if re.search("[\"']document[\"']", tokenizer.templates.get("default", "")):
            return cls(tokenizer, spec, has_template=True)
        return (
            None
            if tokenizer.added_token("<|im_start|>") is None
            else cls(tokenizer, spec, has_template=False)
        )

    def own_bytes(self, instruction: str | None) -> int:
        return len((self._sample + (instruction or "")).encode(errors="replace"))

    def around(self, texts: Sequence[str], instruction: str | None) -> str | ChatText:
        if len(texts) > 1 and texts[0].startswith(_QWEN_OPENING):  # scripts for vLLM write it all themselves
            return "".join(texts)
        given = [instruction or self._instruction, *texts]
        mask = Mask(self._tokenizer.control_tokens.signs, given, self._sample)
        return mask.lifted(self._rendered(*mask.over(given)))

    def _rendered(self, instruction: str, *texts: str) -> str:
        if not self._has_template:
            return _QWEN_PROMPT.format(instruction or _QWEN_INSTRUCTION, *texts)
        contents = [
            *([("system", instruction)] if instruction else []),
            *zip(self._roles, texts, strict=True),
        ]
        messages = [{"role": role, "content": content} for role, content in contents]
        with bounded_template(seconds=1, text_bytes=_COPIES_BYTES_PER_CHARACTER * sum(map(len, texts))):
            return self._tokenizer.render_chat(messages, **self._variables)
