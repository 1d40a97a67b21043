import pytest

from tests.parsing.replies import call, parse
from xpu_llm.frontend.parsing.parts import Content, Reasoning
from xpu_llm.frontend.parsing.registry import REASONING_FORMATS, TOOL_FORMATS


@pytest.mark.parametrize(
    ("text", "is_open", "parts"),
    [
        ("\n<think>\na\n\nb\n</think>\n\nc\n", False, [Reasoning("a\n\nb"), Content("c\n")]),
        ("a</think> b</think>", True, [Reasoning("a"), Content("b</think>")]),
        ("<think>a</think>\n    code", True, [Reasoning("a"), Content("    code")]),
        ("<think>\n\n</think>\n\n", False, []),
        ("</think>a", False, [Content("a")]),
        ("<think>cut o", False, [Reasoning("cut o")]),
        (" Write <think>a</think>", False, [Content(" Write <think>a</think>")]),
        (" <thin", False, [Content(" <thin")]),
    ],
)
def test_thinking_is_set_apart(text, is_open, parts):
    assert parse(text, reasoning="qwen3", is_open=is_open) == parts


def test_a_call_drafted_while_thinking_is_not_made():
    written = TOOL_FORMATS["hermes"].written_calls([("g", {})])
    parts = parse(f"<think>{written}</think>\n\n{written}", "hermes", reasoning="deepseek_r1")
    assert parts == [Reasoning(written), *call("g")]


@pytest.mark.parametrize(("name", "reasoning"), [("qwen3_coder", "qwen3"), ("mistral", "mistral")])
def test_a_call_may_end_the_thinking(name, reasoning):
    text = "Use <tool_call> now.\n" + TOOL_FORMATS[name].written_calls([("g", {})])
    assert parse(text, name, reasoning=reasoning, is_open=True) == [
        Reasoning("Use <tool_call> now."),
        *call("g"),
    ]


@pytest.mark.parametrize(
    ("name", "prompt", "is_open"),
    [
        ("qwen3", "<|im_start|>assistant\n<think>\n", True),
        ("qwen3", "<|im_start|>assistant\n<think>\nFirst,", True),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("qwen3", "<|im_start|>user\nWhat is <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("deepseek_r1", "<think>?<\uff5cAssistant\uff5c>", False),
        ("mistral", "[INST]What is [THINK]?[/INST]", False),
        ("mistral", "Hi", False),
    ],
)
def test_a_prompt_may_open_the_thinking(name, prompt, is_open):
    assert REASONING_FORMATS[name].is_open(prompt) == is_open
