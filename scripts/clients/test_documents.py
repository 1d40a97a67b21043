"""A question answered from documents: one server finds the passage, and another reads it."""

import pytest
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike

from scripts.clients.shared import SERVE
from tests.pooling.shared import MINI_LM
from tests.support import SMALL_MODEL
from tests.support.servers import serving

# No model can know these.
DOCUMENTS = [
    "The ferry to Skarvo leaves at nine, and takes forty minutes.",
    "The lighthouse keeper has a dog. The name of the dog is Biscuit.",
    "The bakery on Mill Street sells rye bread on Tuesdays.",
    "The village school has eleven pupils and one teacher.",
]
QUESTION = "What is the name of the lighthouse keeper's dog?"


@pytest.fixture(scope="module")
def embedding_url():
    with serving(MINI_LM, command=SERVE) as server:
        yield f"{server.url}/v1"


def test_langchain_answers_from_documents(server, embedding_url):
    # Or it would send the ids of OpenAI's tokens.
    embeddings = OpenAIEmbeddings(
        base_url=embedding_url, api_key="none", model=MINI_LM, check_embedding_ctx_length=False
    )
    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 1})
    llm = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="none", model=SMALL_MODEL, temperature=0, max_tokens=40
    )
    inputs = {"passage": retriever | (lambda found: found[0].page_content), "question": RunnablePassthrough()}
    chain = inputs | ChatPromptTemplate.from_template("{passage}\n\n{question}") | llm
    assert "Biscuit" in chain.invoke(QUESTION).text


def test_llama_index_answers_from_documents(server, embedding_url):
    embeddings = OpenAILikeEmbedding(model_name=MINI_LM, api_base=embedding_url, api_key="none")
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in DOCUMENTS], embed_model=embeddings
    )
    settings = {"api_key": "none", "temperature": 0, "max_tokens": 40, "context_window": 1024}
    llm = OpenAILike(model=SMALL_MODEL, api_base=f"{server.url}/v1", is_chat_model=True, **settings)
    answer = index.as_query_engine(llm=llm, similarity_top_k=1).query(QUESTION)
    assert [node.text for node in answer.source_nodes] == [DOCUMENTS[1]]
    assert "Biscuit" in str(answer)
