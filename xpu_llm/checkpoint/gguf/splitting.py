"""How byte-level tokenizers cut a text into words. A GGUF file has only a name for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    prefers_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges give
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # the text goes to Unicode's NFC first


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)


def _by_letters(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_LLAMA3 = Splitting(_by_letters(_THREE_DIGITS), prefers_whole_words=True, adds_bos=True)
# By tokenizer.ggml.pre.
SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_by_letters(_DIGIT), composes=True)),
    "qwen35": Splitting(_by_letters(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "glm4": Splitting(_LLAMA3.patterns, prefers_whole_words=True),
    **dict.fromkeys(
        ("tekken", "pixtral"), Splitting(_by_case(_DIGIT), prefers_whole_words=True, adds_bos=True)
    ),
    **dict.fromkeys(
        ("gpt-4o", "llama4", "minimax-m2"), Splitting(_by_case(_THREE_DIGITS, f"(?i:{_ENDINGS})?"))
    ),
    "deepseek-v3": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK_WORDS)),
    "gpt-2": Splitting((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Splitting((_DIGIT, _GPT2))),
}
