"""The engine inside a Python program, under vLLM's names."""

from xpu_llm.llm.entry import LLM
from xpu_llm.llm.outputs import CompletionOutput, Logprob, RequestOutput
from xpu_llm.llm.sampling_params import SamplingParams

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "SamplingParams"]
