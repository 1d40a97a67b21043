"""The formats, under vLLM's names."""

from xpu_llm.frontend.parsing.hermes import Hermes
from xpu_llm.frontend.parsing.llama import LlamaJson
from xpu_llm.frontend.parsing.mistral import Mistral
from xpu_llm.frontend.parsing.qwen_xml import QwenXml
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat
from xpu_llm.frontend.parsing.tool_format import ToolFormat

NO_PARSER = "none"

# A template gets the first that reads its calls, so those that read the most come last.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "mistral": Mistral(),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QwenXml()),
    "llama3_json": LlamaJson(),
}

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    **dict.fromkeys(("qwen3", "deepseek_r1"), ReasoningFormat("<think>", "</think>")),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
}
