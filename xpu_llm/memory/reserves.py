"""Memory that cannot be derived from shapes. docs/memory.md says how each figure was measured."""

from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.run import Limits
from xpu_llm.spec.sizes import MIB

QUANTIZER_BYTES_PER_ELEMENT = 32

_ENGINE_PROCESS_BYTES = 180 * MIB
_SERVER_PROCESS_BYTES = 80 * MIB
_TOKENIZER_BYTES_PER_TOKEN = 1200
_PARSING_BYTES = 48 * MIB
_REQUEST_BYTES_PER_TOKEN = 160
_BLOCK_BYTES = 400


def host_reserves(model: ModelSpec, limits: Limits) -> dict[str, int]:
    return {
        "engine process": _ENGINE_PROCESS_BYTES,
        "server process": _SERVER_PROCESS_BYTES,
        "tokenizer": _TOKENIZER_BYTES_PER_TOKEN * model.vocab_size,
        "open requests": _PARSING_BYTES + _REQUEST_BYTES_PER_TOKEN * limits.kv_tokens,
        "block bookkeeping": _BLOCK_BYTES * limits.kv_blocks,
    }
