"""The engine inside a Python program, under vLLM's names."""

from xpu_llm.llm.engine_args import EngineArgs
from xpu_llm.llm.entry import LLM
from xpu_llm.llm.lora import LoRARequest
from xpu_llm.llm.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from xpu_llm.llm.pooling import PoolingParams
from xpu_llm.llm.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]
