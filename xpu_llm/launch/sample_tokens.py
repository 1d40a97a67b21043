"""The sample text in a model's tokens. They are cached, so that a later start need not wait for them."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from xpu_llm.base.cache_file import CacheFile, digest
from xpu_llm.checkpoint.stamps import Stamp
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.quant.sample_text import SAMPLE_TOKENS, sample_text


def tokenized_sample(tokenizer: Tokenizer) -> list[int]:
    return list(tokenizer.backend.encode(sample_text()).ids[:SAMPLE_TOKENS])


def sample_tokens(
    config_path: str, stamps: Mapping[str, Stamp], tokenizer: Callable[[], Tokenizer]
) -> list[int]:
    with closing(CacheFile(f"tokens-{digest(config_path)}", digest(stamps, sample_text()))) as file:
        if record := file.read(0):
            return list(json.loads(record))
        tokens = tokenized_sample(tokenizer())
        with suppress(OSError):
            file.begin()
            file.append(json.dumps(tokens).encode())
            file.finish()
        return tokens
