"""Embedding and reranking through each protocol's real client, with the bits of the Python API."""

import asyncio
import base64
import json
import os
import random
import re
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import cohere
import httpx
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

from elinvar import LLM, AsyncLLM, RerankOutput
from tests.support import encoders, generated, hostile
from tests.support.server import serving, wait_until

TEXTS = ["the cat is a dog", "one", "two of a passage, é 😀", "dog " * 40, "one"]
LONG = "cat " * 150 + "dog " * 150
QUERY = "a cat"
CAPACITY = 64


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return hostile.write_pooling_models(tmp_path_factory.mktemp("pooling"))


@pytest.fixture(scope="module")
def embedder(models):
    return LLM(models[0].partition("=")[2], threads=1)


@pytest.fixture(scope="module")
def reranker(models):
    return LLM(models[1].partition("=")[2], threads=1)


@pytest.fixture(scope="module")
def server(models, tiny_model):
    """Its queues are far shorter than the large requests here."""
    limits = ["--max-num-seqs", CAPACITY // 2, "--max-queued-requests", CAPACITY // 2]
    with serving(*models, f"chat={tiny_model}", "--threads", 1, "--log-format", "json", *limits) as server:
        yield server


def scores(reranker, documents=TEXTS, query=QUERY, **options):
    """As (index, score), the best first."""
    return [(each.index, each.score) for each in reranker.rerank(query, documents, **options)]


def vectors(reply):
    return [each["embedding"] for each in reply["data"]]


def logged(server, reply_id):
    lines = wait_until(lambda: [line for line in server.log().splitlines() if reply_id in line])
    (fields,) = map(json.loads, lines)
    return fields


def test_a_vector_is_the_same_alone_and_in_any_batch(embedder):
    alone = np.stack([embedder.embed(text) for text in TEXTS])
    assert alone.dtype == np.float32 and alone.shape == (len(TEXTS), encoders.HIDDEN)
    assert len(np.unique(alone, axis=0)) == len(set(TEXTS))
    order = random.Random(0).choices(range(len(TEXTS)), k=600)
    assert embedder.embed([TEXTS[index] for index in order]).tobytes() == alone[order].tobytes()


def test_dimensions_are_cut_before_normalizing(embedder):
    whole = embedder.embed(TEXTS, normalize=False)
    assert embedder.embed(TEXTS, dimensions=8, normalize=False).tobytes() == whole[:, :8].tobytes()
    expected = whole[:, :8] / np.linalg.norm(whole[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=8), expected, atol=1e-6)


def test_a_ranking_is_sorted_by_score_and_then_by_index(reranker):
    alone = [reranker.rerank(QUERY, [text])[0].score for text in TEXTS]
    expected = [RerankOutput(index=i, score=alone[i], document=text) for i, text in enumerate(TEXTS)]
    expected.sort(key=lambda each: (-each.score, each.index))
    assert alone[1] == alone[4]
    assert reranker.rerank(QUERY, TEXTS) == expected
    assert reranker.rerank(QUERY, TEXTS, top_n=2) == expected[:2]
    logits = np.array(scores(reranker, raw_scores=True))[:, 1]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), [each.score for each in expected], atol=1e-6)


def test_the_async_api_gives_the_same_bits(models, embedder, reranker):
    async def results():
        first, second = (AsyncLLM(model.partition("=")[2], threads=1) for model in models)
        try:
            return await asyncio.gather(
                first.embed(TEXTS * 150, prompt_name="query"), second.rerank(QUERY, [LONG], truncate="left")
            )
        finally:
            await asyncio.gather(first.close(), second.close())

    rows, ranking = asyncio.run(results())
    assert rows.tobytes() == embedder.embed(TEXTS, prompt_name="query").tobytes() * 150
    assert ranking == reranker.rerank(QUERY, [LONG], truncate="left")


def test_openai(server, embedder):
    create = server.client.embeddings.create
    expected = embedder.embed(TEXTS)
    ids = [server.post("/tokenize", model="embedder", prompt=text)["tokens"] for text in TEXTS]
    for settings in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}):
        reply = create(model="embedder", user="one", **settings)
        assert [(each.index, each.embedding) for each in reply.data] == list(enumerate(expected.tolist()))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        assert (reply.model, reply.system_fingerprint) == ("embedder", embedder.fingerprint)
    assert server.post("/detokenize", model="embedder", tokens=ids[0])["prompt"] == f"[CLS] {TEXTS[0]} [SEP]"
    (packed,) = create(model="embedder", input=ids[0], dimensions=5, encoding_format="base64").data
    assert base64.b64decode(packed.embedding) == embedder.embed(TEXTS[0], dimensions=5).tobytes()

    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 302 tokens, but the limit is 256; set"):
        create(model="embedder", input=["one", LONG])
    for fields, text in [
        ({"truncate_prompt_tokens": -1}, "cat " * 150 + "dog " * 104),
        ({"truncate_prompt_tokens": 4}, "cat cat"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, "dog dog"),
    ]:
        reply = create(model="embedder", input=LONG, extra_body=fields)
        assert reply.data[0].embedding == embedder.embed(text).tolist()
    assert logged(server, reply.id)["truncated"] == 1


def test_langchain_and_the_ids_of_another_tokenizer(server, embedder):
    from langchain_openai import OpenAIEmbeddings

    client = OpenAIEmbeddings(
        model="embedder", base_url=f"{server.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    assert client.embed_documents(TEXTS) == embedder.embed(TEXTS).tolist()
    assert client.embed_query(QUERY) == embedder.embed(QUERY).tolist()
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        server.client.embeddings.create(model="embedder", input=[[15339, 91416]])
    for _ in range(2):
        assert vectors(server.post("/v1/embeddings", input=[[7, 8]])) == embedder.embed([[7, 8]]).tolist()
    logged(server, server.post("/v1/embeddings", input=QUERY)["id"])  # The log has caught up.
    assert server.log().count("token ids without its special tokens") == 1


def test_cohere(server, reranker):
    def ranking(reply):
        return [(each.index, each.relevance_score) for each in reply.results]

    settings = {"api_key": "unused", "base_url": server.url, "httpx_client": server.http}
    first, second = cohere.Client(**settings), cohere.ClientV2(**settings)
    asked = {"model": "reranker", "query": QUERY}
    assert ranking(second.rerank(**asked, documents=TEXTS, top_n=3)) == scores(reranker)[:3]
    assert ranking(second.rerank(**asked, documents=[LONG])) == scores(reranker, [LONG], truncate=True)
    assert ranking(second.rerank(**asked, documents=[LONG], max_tokens_per_doc=1)) == scores(
        reranker, ["cat"]
    )

    objects = [{"text": text, "title": "two"} for text in TEXTS]
    reply = first.rerank(**asked, documents=objects, return_documents=True)
    assert ranking(reply) == scores(reranker)
    assert [each.document.dict() for each in reply.results] == [objects[each.index] for each in reply.results]
    reply = first.rerank(**asked, documents=objects, rank_fields=["title", "text"], return_documents=False)
    assert ranking(reply) == scores(reranker, [f"two\n{text}" for text in TEXTS])
    assert reply.results[0].document is None
    with pytest.raises(cohere.BadRequestError) as refusal:
        first.rerank(**asked, documents=["one", LONG])
    assert refusal.value.body["message"].startswith(
        "documents[1] has 305 tokens with its query, but the limit"
    )


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank"])
def test_jina(server, reranker, path):
    documents = [*TEXTS, LONG]
    reply = server.post(path, query=QUERY, documents=documents, truncation=True)
    assert reply["results"] == [
        {"index": each.index, "relevance_score": each.score, "document": {"text": each.document}}
        for each in reranker.rerank(QUERY, documents, truncate=True)
    ]
    assert reply["usage"]["total_tokens"] > encoders.MAX_LENGTH


def test_tei(server, embedder, reranker):
    texts = [*TEXTS, LONG]
    for url in (f"{server.url}/embed", server.url):
        extract = InferenceClient(url, api_key="unused").feature_extraction
        assert extract(texts).tobytes() == embedder.embed(texts, truncate=True).tobytes()
    shared = {"prompt_name": "query", "normalize": False, "dimensions": 3}
    expected = embedder.embed(texts, truncate="left", **shared)
    assert extract(texts, truncation_direction="left", **shared).tobytes() == expected.tobytes()
    assert server.post("/embed", inputs=QUERY) == embedder.embed([QUERY]).tolist()
    refusal = server.http.post("/embed", json={"inputs": LONG, "truncate": False}).json()
    assert refusal["error_type"] == "Validation" and refusal["error"].startswith("inputs has 302 tokens")

    for raw in (False, True):
        assert server.post("/rerank", query=QUERY, texts=texts, raw_scores=raw, return_text=True) == [
            {"index": index, "score": score, "text": texts[index]}
            for index, score in scores(reranker, texts, raw_scores=raw, truncate=True)
        ]
    assert len(server.post("/rerank", query=QUERY, texts=texts, top_n=2)) == 2
    assert server.http.get("/info?model=embedder").json()["max_input_length"] == encoders.MAX_LENGTH
    (tokens,) = server.post("/tokenize?model=embedder", inputs="A cat")
    assert [(each["text"], each["start"]) for each in tokens] == [
        ("[CLS]", None),
        ("A", 0),
        ("cat", 2),
        ("[SEP]", None),
    ]


def test_vllm_scores(server, embedder, reranker):
    def scored(path="/score", **body):
        return [(each["index"], each["score"]) for each in server.post(path, **body)["data"]]

    assert scored(queries=QUERY, documents=TEXTS) == sorted(scores(reranker))
    logits = sorted(scores(reranker, raw_scores=True))
    assert scored("/v1/score", text_1=[QUERY], text_2=TEXTS, use_activation=False) == logits
    assert scored(text_1=["one", QUERY], text_2=["two", TEXTS[1]])[1] == sorted(scores(reranker))[1]

    def dot(first, second):
        return sum(Fraction(one) * Fraction(other) for one, other in zip(first, second, strict=True))

    query, *rows = embedder.embed([QUERY, *TEXTS]).tolist()
    exact = [np.float32(dot(query, row) / (dot(query, query) * dot(row, row)) ** 0.5) for row in rows]
    assert scored(model="embedder", queries=QUERY, documents=TEXTS * 30) == list(enumerate(exact * 30))
    assert scored(model="embedder", queries=["one", QUERY], documents=["one", "one"]) == [
        (0, 1),
        (1, exact[1]),
    ]


_PAIR = {"query": "one", "documents": ["two"]}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": []}, "input must not be empty"),
        ("/v1/embeddings", {"input": ""}, "input must be a non-empty string"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions must be an integer from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "input_type is not supported"),
        ("/v1/embeddings", {"messages": []}, "messages is not supported"),
        ("/v1/embeddings", {"input": "a", "model": "chat"}, "needs an embedder"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "needs an embedder"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "is an embedder"),
        ("/embed", {"inputs": []}, "inputs must not be empty"),
        ("/embed", {"inputs": ["a", ""]}, "inputs[1] must be a non-empty string"),
        ("/embed", {"inputs": "a", "prompt_name": "b"}, "prompt_name 'b' is not one of"),
        ("/rerank", {"query": "a", "texts": []}, "texts must not be empty"),
        ("/rerank", {"query": "a", "texts": [""]}, "texts[0] must be a non-empty string"),
        ("/rerank", _PAIR | {"model": "embedder"}, "needs a reranker"),
        ("/v1/rerank", _PAIR | {"query": ""}, "query must be a non-empty string"),
        ("/v1/rerank", _PAIR | {"documents": [{"body": "a"}]}, "documents[0].text is required"),
        ("/v1/rerank", _PAIR | {"max_chunks_per_doc": 10}, "max_chunks_per_doc is invalid"),
        ("/v2/rerank", _PAIR | {"documents": []}, "documents must not be empty"),
        ("/v2/rerank", _PAIR | {"top_n": -1}, "top_n must be"),
        ("/v2/rerank", _PAIR | {"max_tokens_per_doc": -1}, "max_tokens_per_doc must be"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1 must be one text, or one for each"),
        ("/score", {"queries": "a"}, "documents is required"),
        ("/score", {"queries": "a", "documents": "b", "model": "chat"}, "needs a reranker or an embedder"),
    ],
)
def test_refusals_name_their_cause(server, path, body, message):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and message in response.text, response.text


def test_large_requests_pass_through_a_short_queue_and_leave_room_for_others(server, embedder):
    texts = [f"{number} a" for number in range(10 * CAPACITY)]
    expected = embedder.embed(texts).tolist()
    with ThreadPoolExecutor(4) as pool:
        large = [pool.submit(server.post, "/v1/embeddings", input=texts) for _ in range(4)]
        while not all(each.done() for each in large):
            assert server.post("/embed", inputs=texts[0]) == expected[:1]
    for each in large:
        assert vectors(each.result()) == expected
        assert logged(server, each.result()["id"])["inputs"] == len(texts)


def test_a_client_that_leaves_cancels_its_texts(server):
    workers = server.children("elinvar.worker")
    for worker in workers:
        worker.suspend()
    try:
        body = json.dumps({"inputs": ["one"] * 2000}).encode()
        accepted = 'elinvar_requests_total{model="embedder",protocol="tei"}'
        before = server.metrics().get(accepted, 0)
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
            client.sendall(f"POST /embed HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            wait_until(lambda: server.metrics().get(accepted, 0) > before)
        line = wait_until(lambda: re.search('.*"inputs": ?2000.*', server.log()))
    finally:
        for worker in workers:
            worker.resume()
    fields = json.loads(line[0])
    assert fields["finish_reason"] == "cancelled" and fields["prompt_tokens"] <= 3 * CAPACITY
    assert server.post("/embed", inputs="one")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in hostile.POOLING_CASES.items() if not case.is_slow])
def test_a_hostile_request_is_answered_or_refused(server, name):
    case = hostile.POOLING_CASES[name]
    status, tail, _ = hostile.send(server, case.path, case.body())
    assert status == (400 if case.cause else 200) and re.search(case.cause or "", tail), tail


@pytest.mark.slow
@pytest.mark.parametrize("route", generated.POOLING_BODIES)
def test_generated_requests_are_answered_or_refused(server, route):
    count = int(os.environ.get("REQUESTS_PER_ROUTE", 60))
    statuses = Counter()
    for seed in range(count):
        path, body = generated.http_request(random.Random(f"{route} {seed}"), route)
        response = server.http.post(path, content=body)
        assert response.status_code in (200, 400, 404) and response.json(), (response.text, body)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) >= count // 10, statuses
