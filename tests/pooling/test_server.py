"""Real servers on trained models, against sentence-transformers."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import pytest
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.pooling.shared import E5, MINI_LM, MS_MARCO, QUERY, TEXTS, TOO_LONG
from tests.support import PROSE
from tests.support.servers import serving, wait_for

CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def server():
    with serving(MINI_LM, "--dtype", "float32") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def theirs():
    return SentenceTransformer(MINI_LM, device="cpu")


def embed(server, given, model=MINI_LM, **fields):
    reply = server.client.embeddings.create(model=model, input=given, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def figure(server, name):
    return float(re.search(rf"^vllm:{name}.* (\S+)$", server.http.get("/metrics").text, re.MULTILINE)[1])


def test_embeddings_equal_sentence_transformers(server, theirs):
    texts = [*TEXTS, TOO_LONG]
    assert_allclose(vectors := embed(server, texts, extra_body=CUT), theirs.encode(texts), atol=1e-4)
    assert np.array_equal(embed(server, PROSE, encoding_format="float"), vectors[1:2])
    tokens = theirs.tokenizer(TEXTS)["input_ids"]
    assert np.array_equal(embed(server, tokens), vectors[:-1])
    assert np.array_equal(embed(server, tokens[0]), vectors[:1])
    usage = server.client.embeddings.create(model=MINI_LM, input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, tokens))


def test_dimensions_types_and_a_shorter_cut(server, theirs):
    expected = theirs.encode([PROSE], truncate_dim=50, normalize_embeddings=True)
    assert_allclose(embed(server, PROSE, dimensions=50), expected, atol=1e-4)
    fields = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big", "dimensions": 50}
    (item,) = server.http.post("/v1/embeddings", json={"input": PROSE} | fields).json()["data"]
    assert_allclose(np.frombuffer(base64.b64decode(item["embedding"]), ">f2"), expected[0], atol=1e-3)
    cut = theirs.tokenizer(PROSE, truncation=True, max_length=9)["input_ids"]
    assert np.array_equal(embed(server, PROSE, extra_body={"truncate_prompt_tokens": 9}), embed(server, cut))
    assert np.linalg.norm(embed(server, PROSE, extra_body={"normalize": False})) > 1.1


def test_an_embedding_model_scores_by_cosine(server, theirs):
    reply = server.http.post("/score", json={"text_1": QUERY, "text_2": TEXTS}).json()
    expected = theirs.similarity(theirs.encode([QUERY]), theirs.encode(TEXTS))[0]
    assert_allclose([item["score"] for item in reply["data"]], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": ["a", TOO_LONG]}, "256 tokens. However, input 1 has at least"),
        ("/v1/embeddings", {"input": ["a"] * 8000 + ["a " * 255]}, "input 8000 has at least 257 tokens"),
        ("/v1/embeddings", {"input": ["a"] * 8193}, "may have 8192"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": [[1], []]}, "Input 1 is empty"),
        ("/v1/embeddings", {"input": [1, "a"]}, "must be a string"),
        ("/v1/embeddings", {"input": [[99_999]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "-1 stands for that"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no text"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "does not support messages"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "one query, or one for each"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "instruction": "Find"}, "no prompt"),
        ("/v1/chat/completions", {"messages": []}, "Use /v1/embeddings"),
        ("/v1/messages", {}, "cannot generate text"),
    ],
)
def test_bad_requests_are_named(server, path, body, words):
    response = server.http.post(path, json=body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True), response.text


def test_a_large_batch_lets_others_pass_and_ends_when_its_client_leaves(server):
    before, body = (
        figure(server, "prompt_tokens_total"),
        json.dumps({"input": [TOO_LONG[:1500]] * 1500} | CUT),
    )
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        wait_for(lambda: figure(server, "prompt_tokens_total") > before)
        assert embed(server, TEXTS).shape == (len(TEXTS), 384)
        assert figure(server, "prompt_tokens_total") - before < 1000 * 256
    wait_for(lambda: figure(server, "num_requests_waiting") + figure(server, "num_requests_running") == 0)
    assert figure(server, "request_success_total.*abort") > 0
    assert figure(server, "prompt_tokens_total") - before < 1000 * 256


def test_thousands_of_inputs_keep_their_order_across_a_restart(server):
    texts, before = [f"Item {number}" for number in range(3000)], figure(server, "prompt_tokens_total")
    with ThreadPoolExecutor() as pool:
        vectors = pool.submit(embed, server, texts)
        wait_for(lambda: figure(server, "prompt_tokens_total") > before)
        server.kill_engine()
        assert np.array_equal(vectors.result()[::100], embed(server, texts[::100]))


@pytest.mark.slow
def test_e5_equals_sentence_transformers():
    texts = [f"passage: {text}" for text in (*TEXTS, TOO_LONG)]
    with serving(E5, "--dtype", "float32") as server:
        ours = embed(server, texts, E5, extra_body=CUT)
    assert_allclose(ours, SentenceTransformer(E5, device="cpu").encode(texts), atol=1e-4)


def test_a_cross_encoder_equals_sentence_transformers():
    documents = [*TEXTS, TOO_LONG]
    queries = [TOO_LONG[:1400], TOO_LONG[:3000], TOO_LONG[:2000], QUERY]
    others = [TOO_LONG[:3000], TOO_LONG[:2000], "Onions.", ""]
    theirs = CrossEncoder(MS_MARCO, device="cpu")
    expected = theirs.predict([(QUERY, document) for document in documents])
    with serving(MS_MARCO, "--dtype", "float32") as server:
        body = {"model": MS_MARCO, "query": QUERY, "documents": documents}
        assert server.http.post("/v1/rerank", json=body).json()["error"]["code"] == "context_length_exceeded"
        results = server.http.post("/v1/rerank", json=body | CUT).json()["results"]
        best = server.http.post("/v2/rerank", json=body | CUT | {"top_n": 2}).json()["results"]
        pairs = server.client.post("/score", cast_to=object, body={"queries": queries, "items": others} | CUT)
        with pytest.raises(openai.BadRequestError, match="reranker"):
            embed(server, "a", MS_MARCO)
    order = np.argsort(-expected)
    assert [(one["index"], one["document"]["text"]) for one in results] == [
        (at, documents[at]) for at in order
    ]
    assert_allclose([one["relevance_score"] for one in results], expected[order], atol=1e-3)
    assert best == results[:2]
    expected = theirs.predict(list(zip(queries, others, strict=True)))
    assert_allclose([one["score"] for one in pairs["data"]], expected, atol=1e-3)
