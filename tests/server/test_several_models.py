"""One server with several models: every protocol picks by name, and no model harms another."""

import gzip
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import grpc
import httpx
import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from elinvar.cli.chat.remote import RemoteModel
from elinvar.server.errors import ApiError
from elinvar.server.model_names import ModelNames
from elinvar.tools.openai_client import ServerError
from tests.support import encoders, tiny
from tests.support.server import run, serving, wait_until
from tests.support.triton import as_lists, decode, streaming, tensors

KEY = "sesame"
AUTH = {"x-api-key": KEY}
FIRST, SECOND = "owner/first", "owner/second"
HELLO = [{"role": "user", "content": "one"}]
GREEDY = {"temperature": 0, "max_tokens": 8}
ENDLESS = {"prompt": "one", "max_tokens": 3000, "ignore_eos": True, "seed": 1}


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("other"), hidden_size=64, max_position_embeddings=3500)


@pytest.fixture(scope="module")
def server(tiny_model, other_model, tmp_path_factory):
    embedder = encoders.write_embedder(tmp_path_factory.mktemp("embedder"))
    models = [f"vectors={embedder}", f"{FIRST}={tiny_model}", f"{SECOND}={other_model}"]
    flags = ["--max-model-len", 4096, "--set", "first.max-num-seqs=2", "--max-queued-requests", 0]
    with serving(models, *flags, "--api-key", KEY, "--log-format", "json") as started:
        started.http.headers.update(AUTH)
        started.client.api_key = KEY
        yield started


@pytest.fixture(scope="module")
def texts(server):
    """Each generator's greedy answer."""
    found = {
        name: server.complete(model=name, prompt="one", **GREEDY)["choices"][0]["text"]
        for name in (FIRST, SECOND)
    }
    assert found[FIRST] != found[SECOND]
    return found


def refusal(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def log_lines(server, **wanted):
    lines = map(json.loads, server.log().splitlines())
    return [line for line in lines if wanted.items() <= line.items()]


def restarts(server, name):
    return server.metrics()[f'elinvar_worker_restarts_total{{model="{name}"}}']


@pytest.mark.parametrize(
    ("name", "task", "meant"),
    [
        (None, "generate", "a/chat"),
        ("tgi", "generate", "a/chat"),
        (None, None, "a/chat"),
        (None, ("rerank", "embed"), "a/same"),
        ("a/chat:latest", None, "a/chat"),
        ("big", "generate", "big:latest"),
        ("same", "embed", "a/same"),
        ("same", "generate", "./b/same/"),
        ("gpt-4o", "embed", "a/same"),
        ("gpt-4o", "generate", "404 .* 'a/same', 'a/chat', 'b/chat', 'big:latest' and './b/same/' are"),
        ("chat", "generate", "404 .* may be 'a/chat' or 'b/chat'"),
        ("same", None, "404 .* may be"),
        ("a/same", "generate", "400 .* is an embedder, .* needs a text generator; use 'a/chat'"),
        (None, "rerank", "400 .* needs a reranker; none is served here"),
    ],
)
def test_what_a_name_means(name, task, meant):
    generators = dict.fromkeys(["a/chat", "b/chat", "big:latest", "./b/same/"], "generate")
    names = ModelNames({"a/same": "embed"} | generators, accepts_any=False)
    status, _, message = meant.partition(" ")
    if not message:
        assert names.find(name, task) == meant
        return
    with pytest.raises(ApiError, match=message) as caught:
        names.find(name, task)
    assert caught.value.status == int(status)


def test_a_model_answers_as_it_does_alone(server, tiny_server):
    body = {"prompt": "one two", "seed": 3, "max_tokens": 20, "logprobs": 2}
    alone, among = tiny_server.complete(**body), server.complete(**body)
    assert (among["model"], among["choices"]) == (FIRST, alone["choices"])
    assert among["system_fingerprint"] == alone["system_fingerprint"]


def test_the_start_up_lines_have_a_working_request_for_each(server):
    assert "Serving 3 models" in server.banner
    requests = [line.split() for line in server.banner.splitlines() if "Try:" in line]
    assert [words[2].rpartition("/")[2] for words in requests] == ["embeddings", "completions", "completions"]
    body = server.banner.split("-d '")[1].partition("'")[0]
    assert server.http.post("/v1/embeddings", content=body).json()["model"] == "vectors"


def test_openai(server, texts):
    client = server.client
    cards = [(card.id, card.task, card.state) for card in client.models.list()]
    assert cards == [
        ("vectors", "embed", "loaded"),
        (FIRST, "generate", "loaded"),
        (SECOND, "generate", "loaded"),
    ]
    assert client.models.retrieve("second").max_model_len == 3500
    assert (
        client.completions.create(model="second:latest", prompt="one", **GREEDY).choices[0].text
        == texts[SECOND]
    )
    chunks = client.chat.completions.create(model=SECOND, messages=HELLO, stream=True, **GREEDY)
    assert {chunk.model for chunk in chunks} == {SECOND}
    assert server.post("/tokenize", model="second", prompt="one")["max_model_len"] == 3500
    assert server.post("/detokenize", model="vectors", tokens=[100])["prompt"]
    assert server.http.get("/tokenizer_info?model=second").json()["model_max_length"] == 3500
    with pytest.raises(openai.NotFoundError, match=f"vectors.*{FIRST}.*{SECOND}"):
        client.chat.completions.create(model="third", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match=f"is an embedder.*{FIRST}"):
        client.chat.completions.create(model="vectors", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match=r"is a text generator.*vectors"):
        client.embeddings.create(model="first", input="one")


def test_a_response_goes_on_with_its_model(server):
    responses = server.client.responses
    begun = responses.create(model="second", input="one", max_output_tokens=4)
    assert responses.retrieve(begun.id).model == SECOND
    assert len(responses.input_items.list(begun.id).data) == 1
    body = {"previous_response_id": begun.id, "input": "two", "max_output_tokens": 4}
    assert [responses.create(**body).model, responses.create(model="first", **body).model] == [SECOND, FIRST]


def test_anthropic(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        assert client.messages.create(model="second", messages=HELLO, max_tokens=2).model == SECOND
        assert client.messages.count_tokens(model="second", messages=HELLO).input_tokens
        assert [card.id for card in client.models.list().data] == ["vectors", FIRST, SECOND]
        with pytest.raises(anthropic.NotFoundError, match=SECOND):
            client.messages.create(model="claude-haiku-4-5", messages=HELLO, max_tokens=2)


def test_tgi_and_sagemaker(server, texts):
    body = {"inputs": "one", "parameters": {"max_new_tokens": 8, "return_full_text": False}}
    assert server.post("/generate", **body)["generated_text"] == texts[FIRST]
    assert server.post("/generate", model="second", **body)["generated_text"] == texts[SECOND]
    assert server.post("/invocations", model="second", **body)[0]["generated_text"] == texts[SECOND]
    assert server.post("/invocations?model=second", messages=HELLO, model="tgi", **GREEDY)["model"] == SECOND
    client = InferenceClient(f"{server.url}/generate?model=second", token=KEY)
    assert client.text_generation("one", max_new_tokens=8) == texts[SECOND]
    assert [server.http.get(path).json()["model_id"] for path in ("/info", "/info?model=second")] == [
        FIRST,
        SECOND,
    ]
    assert SECOND in refusal(server.http.post("/generate?model=third", json=body), 404)
    assert SECOND in refusal(server.http.post("/invocations?model=third", json=body), 404)
    both = server.http.post("/v1/completions?model=first", json={"model": "second", "prompt": "one"})
    assert "names both" in refusal(both, 400)["message"]


def test_the_root_and_sagemaker_embed(server, texts):
    (item,) = server.post("/v1/embeddings", input="one")["data"]
    assert server.post("/invocations", input="one")["data"] == [item]
    vectors = server.post("/embed", inputs=["one"])
    assert server.post("/", inputs=["one"]) == server.post("/", inputs="one") == vectors
    client = InferenceClient(server.url, token=KEY)
    assert client.feature_extraction("one").tolist() == np.float32(vectors).tolist()
    assert client.text_generation("one", max_new_tokens=8, return_full_text=False) == texts[FIRST]
    assert server.post("/tokenize", inputs="one")[0][0]["special"]
    assert "needs a reranker" in refusal(server.http.post("/", json={"query": "a", "texts": ["b"]}), 400)
    assert server.post("/invocations", inputs="one", model="vectors") == vectors
    assert "embedding" in server.http.get("/info?model=vectors").json()["model_type"]


def test_ollama(server):
    assert server.post(
        "/api/chat", model="second:latest", messages=HELLO, stream=False, options={"num_predict": 2}
    )["done"]
    assert "embedding" in server.post("/api/show", name="vectors:latest")["capabilities"]
    assert SECOND in refusal(server.http.post("/api/embed", json={"model": "third", "input": "one"}), 404)
    assert "did you mean POST /api/chat" in refusal(server.http.post("/api/chats"), 404)


def test_awkward_bodies(server, texts):
    def post(content, **headers):
        return server.http.post("/v1/completions", content=content, headers=headers)

    data = json.dumps({"prompt": "one", "user": "x" * 100_000, **GREEDY, "model": "second"}).encode()
    for reply in (post(gzip.compress(data), **{"content-encoding": "gzip"}), post(b"\xef\xbb\xbf" + data)):
        assert reply.json()["choices"][0]["text"] == texts[SECOND]
    assert refusal(post(b'{"model": 2, "prompt": "one"}'), 400)["param"] == "model"
    for content in (b"", b"[]", b'{"model": "second"', b"[" * 10_000):
        assert refusal(post(content), 400)["param"] == "body"
    assert len(refusal(post(json.dumps({"model": "x" * 10**6})), 404)["message"]) < 400


def test_triton(server, texts):
    values = {"text_input": "one", "max_tokens": 8, "exclude_input_in_output": True}
    http_client = tritonclient.http.InferenceServerClient(server.url.removeprefix("http://"))
    with http_client, tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        index = http_client.get_model_repository_index(headers=AUTH)
        assert [(each["name"], each["state"]) for each in index[:3]] == [
            (name, "READY") for name in (FIRST, SECOND, "ensemble")
        ]
        assert [each.name for each in client.get_model_repository_index(headers=AUTH).models] == [
            each["name"] for each in index
        ]
        assert http_client.get_model_config(SECOND, "1", headers=AUTH)["name"] == SECOND
        assert client.get_model_metadata(SECOND, headers=AUTH).name == SECOND
        for each in (client, http_client):
            ready = [
                each.is_model_ready(name, headers=AUTH) for name in (SECOND, "ensemble", "vectors", "third")
            ]
            assert ready == [True, True, False, False]
            assert (each.is_model_ready("ensemble"), each.is_model_ready(SECOND)) == (True, False)
        result = http_client.infer(SECOND, tensors(tritonclient.http, **values), headers=dict(AUTH))
        assert result.as_numpy("text_output").flat[0].decode() == texts[SECOND]
        result = client.infer("ensemble", tensors(**values), headers=AUTH | {"model": "second"})
        assert as_lists(result)["text_output"] == [texts[SECOND]]
        with pytest.raises(InferenceServerException, match=f"NOT_FOUND.*{SECOND}"):
            client.infer("third", tensors(**values), headers=AUTH)
    assert server.post("/v2/models/ensemble/generate?model=second", **values)["text_output"] == texts[SECOND]
    with streaming(server, AUTH) as stream:
        for name in (FIRST, "vectors", SECOND):
            stream.send(name, name, **values)
        replies = stream.until_final(3)
    assert {each["id"]: each["text_output"][0] for each in replies if "id" in each} == texts
    assert any("is an embedder" in each.get("error", "") for each in replies)


def test_jetstream(server, texts):
    def text(**metadata):
        return decode(server, "one", max_tokens=8, metadata=list((AUTH | metadata).items()))[0][0]

    assert {FIRST: text(), SECOND: text(model="second")} == texts
    with pytest.raises(grpc.RpcError, match=SECOND) as caught:
        text(model="third")
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.slow
def test_the_terminal_chats_with_a_generator(server):
    flags = ["--url", server.url, "--api-key", KEY, "--max-tokens", 2]
    done = run("chat", *flags, input="Hello\n")
    assert done.returncode == 0 and f"{FIRST} at" in done.stderr
    with pytest.raises(ServerError, match=f"cannot chat; {FIRST} can"):
        RemoteModel(server.url, "vectors", KEY)


def test_probes_name_models_only_to_callers_with_the_key(server):
    assert server.http.get("/health").json() == {
        "models": dict.fromkeys(["vectors", FIRST, SECOND], "loaded")
    }
    assert server.http.get("/livez?model=second").json() == {"models": {SECOND: "loaded"}}
    assert server.http.get("/health?model=third").status_code == 404
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for path in ("/health", "/livez", "/ping", "/", "/v2/health/live", "/v2/models/ensemble/ready"):
            assert (stranger.get(path).status_code, stranger.get(path).text) == (200, "")
            served, unknown = (stranger.get(path, params={"model": name}) for name in (SECOND, "third"))
            assert (served.status_code, served.text) == (401, unknown.text)
        assert "owner" not in stranger.get("/v2/models/third/ready").text


def test_metrics_and_logs_name_the_model(server):
    before = server.metrics()
    reply = server.complete(model="second", prompt="one", max_tokens=3, ignore_eos=True)
    server.http.post("/v1/completions", json={"model": "second"}, headers={"x-request-id": "bad"})
    server.post("/v1/embeddings", input=["one", "two"])
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown[f'elinvar_tokens_total{{kind="output",model="{SECOND}"}}'] == 3
    assert grown[f'elinvar_request_seconds_count{{model="{FIRST}"}}'] == 0
    assert grown['elinvar_request_seconds_count{model="vectors"}'] == 1
    assert grown[f'elinvar_failed_requests_total{{model="{SECOND}",status="400"}}'] == 1
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    assert len(families) == len({family.name for family in families})
    assert all("model" in sample.labels for family in families for sample in family.samples)
    assert (
        before['elinvar_model_loaded{model="vectors"}']
        == before['elinvar_model_loads_total{model="vectors"}']
        == 1
    )
    wait_until(lambda: log_lines(server, id=reply["id"], model=SECOND))
    wait_until(lambda: log_lines(server, request_id="bad", model=SECOND))


@contextmanager
def all_paused(server):
    workers = server.children("elinvar.worker")
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            worker.resume()


def test_a_full_queue_refuses_only_its_own_models_requests(server):
    def status(name, n=1):
        body = {"model": name, "prompt": "one", "max_tokens": 2, "n": n}
        return server.http.post("/v1/completions", json=body).status_code

    def accepted(name):
        return server.metrics().get(f'elinvar_requests_total{{model="{name}",protocol="openai"}}', 0)

    first_before, second_before = accepted(FIRST), accepted(SECOND)
    with ThreadPoolExecutor(32) as pool, all_paused(server):
        filling = pool.submit(status, FIRST, 2)
        wait_until(lambda: accepted(FIRST) > first_before)
        mixed = [pool.submit(status, name) for name in [FIRST, FIRST, SECOND] * 10]
        wait_until(
            lambda: accepted(SECOND) == second_before + 10 and sum(each.done() for each in mixed) == 20
        )
    assert [each.result() for each in [filling, *mixed]] == [200, *[429, 429, 200] * 10]


@pytest.mark.slow
def test_a_crash_touches_no_other_model_and_shutdown_drains_all(tiny_model, other_model):
    with serving([f"a={tiny_model}", f"b={other_model}"]) as server:
        expected = [server.complete(model=name, **ENDLESS)["choices"][0]["text"] for name in "ab"]
        victim, bystander = server.children("elinvar.worker")
        streams = [server.stream("/v1/completions", model=name, **ENDLESS) for name in "ab"]
        begun = [next(stream)["choices"][0]["text"] for stream in streams]
        victim.kill()
        wait_until(lambda: restarts(server, "a") + restarts(server, "b"))
        assert sorted(restarts(server, name) for name in "ab") == [0, 1] and bystander.is_running()
        assert server.http.get("/health").status_code == 200
        server.process.send_signal(signal.SIGTERM)
        rest = ["".join(chunk["choices"][0]["text"] for chunk in stream) for stream in streams]
        assert [start + end for start, end in zip(begun, rest, strict=True)] == expected
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_a_model_that_cannot_start_again_leaves_the_other_in_service(tiny_model, tmp_path):
    doomed = shutil.copytree(tiny_model, tmp_path / "doomed")
    with serving([f"doomed={doomed}", f"sound={tiny_model}"]) as server:
        (doomed / "model.safetensors").unlink()
        for worker in server.children("elinvar.worker"):
            worker.kill()
        states = {"models": {"doomed": "failed", "sound": "loaded"}}
        wait_until(lambda: server.http.get("/livez").json() == states)
        assert server.http.get("/health").json() == states
        assert server.http.get("/health?model=doomed").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "one"}).status_code == 503
        assert server.complete(model="sound", prompt="one", max_tokens=2)["model"] == "sound"


@pytest.mark.slow
def test_a_model_that_has_left_memory_is_healthy_and_comes_back(tiny_model):
    flags = ["--kv-cache-tokens", 200_000, "--memory-gb", 0.2]
    with serving([f"a={tiny_model}", f"b={tiny_model}"], *flags) as server:
        assert server.http.get("/health?model=b").json() == {"models": {"b": "unloaded"}}
        assert server.http.get("/v2/models/b/ready").status_code == 200
        assert server.post("/tokenize", model="b", prompt="one")["count"] == 1
        assert [card.state for card in server.client.models.list()] == ["loaded", "unloaded"]
        assert server.complete(model="b", prompt="one", max_tokens=2)["model"] == "b"
        assert server.http.get("/health").json() == {"models": {"a": "unloaded", "b": "loaded"}}
        metrics = server.metrics()
        names = ("model_loaded", "model_loads_total", "model_evictions_total", "worker_restarts_total")
        values = [[metrics[f'elinvar_{name}{{model="{model}"}}'] for name in names] for model in "ab"]
        assert values == [[0, 1, 1, 0], [1, 2, 0, 0]]
        assert metrics['elinvar_model_memory_bytes{model="a"}'] == 0
        assert 0 < metrics['elinvar_model_memory_bytes{model="b"}'] <= 0.2e9
