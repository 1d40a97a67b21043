"""Low-bit LLM inference with memory planned before it starts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xpu_llm.base.errors import InputError, RefusedError
    from xpu_llm.llm import (
        LLM,
        EngineArgs,
        LoRARequest,
        PoolingParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from xpu_llm.optimize import optimize_model

__all__ = [
    "LLM",
    "EngineArgs",
    "InputError",
    "LoRARequest",
    "PoolingParams",
    "RefusedError",
    "SamplingParams",
    "StructuredOutputsParams",
    "optimize_model",
]

# Imported on first use, so that `xpu-llm plan` does not wait for torch.
_HOMES = {
    "LLM": "llm",
    "EngineArgs": "llm",
    "LoRARequest": "llm",
    "PoolingParams": "llm",
    "SamplingParams": "llm",
    "StructuredOutputsParams": "llm",
    "optimize_model": "optimize",
    "InputError": "base.errors",
    "RefusedError": "base.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'xpu_llm' has no attribute {name!r}")
    return getattr(import_module(f"xpu_llm.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
