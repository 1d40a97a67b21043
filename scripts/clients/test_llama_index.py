import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool

from scripts.clients.shared import QUESTION, Weather
from tests.support import SMALL_MODEL


@pytest.mark.parametrize(("module", "name"), [("openai_like", "OpenAILike"), ("openllm", "OpenLLM")])
def test_llama_index(server, module, name):
    client = getattr(pytest.importorskip(f"llama_index.llms.{module}"), name)
    settings = {"api_key": "none", "temperature": 0, "max_tokens": 60, "context_window": 1024}
    settings |= {"model": SMALL_MODEL, "api_base": f"{server.url}/v1"}
    llm, opening = client(**settings), "The capital of France is"
    assert "Paris" in (text := llm.complete(opening).text)
    assert list(llm.stream_complete(opening))[-1].text == text

    llm = client(**settings, is_chat_model=True, is_function_calling_model=True)
    messages = [ChatMessage(role="user", content=QUESTION)]
    assert "Paris" in (text := llm.chat(messages).message.content)
    assert list(llm.stream_chat(messages))[-1].message.content == text
    tool = FunctionTool.from_defaults(lambda city: "Rain", "weather", Weather.__doc__, fn_schema=Weather)
    asking = llm.chat_with_tools([tool], QUESTION, tool_choice="required")
    assert Weather(**llm.get_tool_calls_from_response(asking)[0].tool_kwargs)
