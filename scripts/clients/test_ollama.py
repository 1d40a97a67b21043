"""LangChain's classes for Ollama, against one server that has a chat model and an embedding model."""

import json

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

from scripts.clients.shared import QUESTION, SERVE, Weather
from tests.pooling.shared import MINI_LM
from tests.support import SMALL_MODEL
from tests.support.servers import serving


@tool
def weather(city: str) -> str:
    """Says whether it rains."""
    return f"It {'snows' if city == 'Lima' else 'rains'} in {city}."


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    small = {"model": SMALL_MODEL, "load-in-low-bit": "sym_int8", "max-model-len": 1024, "max-num-seqs": 2}
    path = tmp_path_factory.mktemp("ollama") / "models.yaml"
    path.write_text(json.dumps({"models": [small, {"model": MINI_LM}]}))
    with serving("--config", path, command=SERVE) as server:
        yield {"base_url": server.url, "validate_model_on_init": True, "temperature": 0}
        assert "Traceback" not in server.log


def test_langchain_chats(settings):
    llm = ChatOllama(model=SMALL_MODEL, num_predict=40, num_ctx=8192, keep_alive="10m", **settings)
    assert "Paris" in (reply := llm.invoke(QUESTION)).content
    assert reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in llm.stream(QUESTION)) == reply.content
    assert OllamaLLM(model=SMALL_MODEL, num_predict=40, **settings).invoke(QUESTION) == reply.content
    assert isinstance(llm.with_structured_output(Weather).invoke(QUESTION), Weather)


def test_langchain_calls_a_tool(settings):
    llm, messages = ChatOllama(model=SMALL_MODEL, num_predict=40, **settings).bind_tools([weather]), []
    for city in ("Oslo", "Rome"):  # so small a model calls a tool only if it has seen that done
        call = {"name": "weather", "args": {"city": city}, "id": city, "type": "tool_call"}
        messages += [HumanMessage(f"Weather in {city}?"), AIMessage("", tool_calls=[call])]
        messages += [result := weather.invoke(call), AIMessage(result.content)]
    messages.append(HumanMessage("Weather in Lima?"))
    (call,) = (asking := llm.invoke(messages)).tool_calls
    assert (call["name"], call["args"]) == ("weather", {"city": "Lima"})
    assert "snows" in llm.invoke([*messages, asking, weather.invoke(call)]).content


def test_langchain_embeds(settings):
    texts = ["The ferry leaves at nine.", "The keeper has a dog.", "The bakery sells rye bread."]
    store = InMemoryVectorStore.from_texts(texts, OllamaEmbeddings(model=MINI_LM, **settings))
    assert store.similarity_search("Who has a pet?", k=1)[0].page_content == texts[1]
