"""The formats, under vLLM's names."""

from xpu_llm.frontend.parsing.deepseek import DeepSeek
from xpu_llm.frontend.parsing.gemma import Gemma
from xpu_llm.frontend.parsing.hermes import Hermes
from xpu_llm.frontend.parsing.key_value import GLM, MINIMAX
from xpu_llm.frontend.parsing.llama import LlamaJson
from xpu_llm.frontend.parsing.messages import Channels, Harmony, Muse
from xpu_llm.frontend.parsing.mistral import Mistral
from xpu_llm.frontend.parsing.pythonic import Pythonic
from xpu_llm.frontend.parsing.qwen_xml import QwenXml
from xpu_llm.frontend.parsing.reasoning import ReasoningFormat
from xpu_llm.frontend.parsing.tool_format import ToolFormat

NO_PARSER = "none"
_HARMONY, _MUSE = Harmony(), Muse()
_LLAMA4_TAGS = "<|python_start|>", "<|python_end|>"

# A template gets the first that reads its calls, so those that read the most come last.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "mistral": Mistral(),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QwenXml()),
    **dict.fromkeys(("glm45", "glm47"), GLM),
    "minimax_m2": MINIMAX,
    "gemma4": Gemma(),
    "deepseek_v3": DeepSeek(has_fence=True),
    "deepseek_v31": DeepSeek(has_fence=False),
    "openai": _HARMONY,
    "muse_glimmer": _MUSE,
    "lfm2": Pythonic("<|tool_call_start|>", "<|tool_call_end|>", needs_markers=True),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), Pythonic(*_LLAMA4_TAGS, needs_markers=False)),
    "llama3_json": LlamaJson(),
    "llama4_json": LlamaJson(*_LLAMA4_TAGS),
}

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    **dict.fromkeys(
        ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "minimax_m2", "nemotron_v3"),
        ReasoningFormat("<think>", "</think>"),
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", "thought"),
    "openai_gptoss": Channels(_HARMONY),
    "muse_glimmer": Channels(_MUSE),
}
