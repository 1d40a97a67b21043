"""The text on which a model runs once, so that the rotated formats know its matrices' inputs. No torch."""

from pathlib import Path
from random import Random

SAMPLE_TOKENS = 1536  # at most
_COMMON_TOKENS = 30_000  # vocabularies tend to begin with those


def sample_text() -> str:
    """Prose, chat, code and mathematics, and some fifteen languages. What it leaves out loses more."""
    return Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")


def random_tokens(vocab_size: int) -> list[int]:
    """For a model without a tokenizer. They serve nearly as well."""
    return Random(0).choices(range(min(vocab_size, _COMMON_TOKENS)), k=SAMPLE_TOKENS)
