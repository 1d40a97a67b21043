"""A GGUF file's tokens, and what it says about ending and sampling a reply."""

from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Any

from xpu_llm.base.errors import InputError
from xpu_llm.checkpoint.gguf.file import GgufFile

KEYS = "tokenizer.ggml."
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
# A file names one end token, where generation_config.json had several. The others are known by their text.
_END_TEXTS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),  # Llama 3
        *("<|im_end|>", "<|endoftext|>"),  # ChatML
        "<|end|>",  # Phi
        *("<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
        *("<|return|>", "<|call|>"),  # gpt-oss
        "<|eot|>",  # Llama 4 and Muse Glimmer
    )
)
# In other vocabularies they are ordinary text. GLM ends a reply by beginning the next turn.
_END_TEXTS_IF_CONTROL = ("</s>", "<eos>", "<|user|>", "<|observation|>", "[e~[")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        # Ollama's Gemma 3 lists tokens for images after the last that the model has.
        self._count = embedding.shape[0] if (embedding := file.tensors.get("token_embd.weight")) else None
        self.texts: list[str] = list(islice(file.token_list(KEYS + "tokens", str), self._count))
        kinds = self.per_token("token_type", int)
        self.kinds = [
            Kind.CONTROL if text in _END_TEXTS else kind for text, kind in zip(self.texts, kinds, strict=True)
        ]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: token for token, text in enumerate(self.texts)}

    def per_token(self, key: str, kind: type) -> list[Any]:
        if len(values := list(islice(self._file.token_list(KEYS + key, kind), self._count))) != len(
            self.texts
        ):
            raise InputError(
                f"{self._file.path}: {KEYS}{key} has {len(values)} entries for {len(self.texts)} tokens."
            )
        return values

    def is_added(self, token: int) -> bool:
        """Whether it is found in a text before that is cut into words."""
        return self.kinds[token] in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)

    def named(self, role: str) -> int | None:
        settings, key = self._file.settings, f"{KEYS}{role}_token_id"
        if key not in settings:
            return _SENTENCE_PIECE_IDS.get(role) if settings.values.get(KEYS + "model") == "llama" else None
        if role == "padding" and settings.values[key] not in range(len(self.texts)):  # -1, for none
            return None
        if (token := settings.count(key, least=0)) >= len(self.texts):
            raise settings.invalid(key, f"one of the {len(self.texts)} tokens")
        return token

    def end_tokens(self) -> list[int]:
        """The file's own first."""
        by_text = (
            token
            for token, text in enumerate(self.texts)
            if self.kinds[token] == Kind.CONTROL and (text in _END_TEXTS or text in _END_TEXTS_IF_CONTROL)
        )
        key = KEYS + "eos_token_ids"
        listed = self._file.token_list(key, int) if key in self._file.token_lists else ()
        tokens = dict.fromkeys((*map(self.named, ("eos", "eot", "eom")), *listed, *by_text))
        within_reply = "<|end|>" if "<|return|>" in self.texts else None  # it ends one of gpt-oss's messages
        return [
            t for t in tokens if t is not None and 0 <= t < len(self.texts) and self.texts[t] != within_reply
        ]


def generation_config(file: GgufFile) -> dict[str, Any]:
    """What generation_config.json would hold."""
    values = file.settings.values
    config = {
        name: values[key]
        for short, name in _SAMPLING_KEYS.items()
        if (key := f"general.sampling.{short}") in values
    }
    if config:
        config["do_sample"] = config.get("temperature") != 0
    if KEYS + "tokens" in file.token_lists:
        vocabulary = Vocabulary(file)
        config |= {"bos_token_id": vocabulary.named("bos"), "eos_token_id": vocabulary.end_tokens() or None}
    return config
