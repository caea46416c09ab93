"""The OpenAI routes, over real sockets and with the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from elinvar import SamplingParams
from elinvar.tools.bench.prompts import sample_text
from tests.support import tiny
from tests.support.server import serving

P = {"prompt": "one, two, three,", "seed": 0, "temperature": 0, "max_tokens": 10, "logprobs": 2}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def p_is_unchanged_afterwards(tiny_server):
    before = tiny_server.complete(**P)["choices"]
    yield
    assert tiny_server.complete(**P)["choices"] == before


def at_once(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.complete(**body)["choices"], bodies))


def join(whole, part):
    """Adds a chunk's choice, or a field of it, to those before it."""
    if isinstance(part, dict):
        kept = {key: value for key, value in part.items() if key in ("index", "seed", "role")}
        return (
            (whole or {}) | {key: join((whole or {}).get(key), value) for key, value in part.items()} | kept
        )
    return part if whole is None else whole + part


def test_the_official_client_streams_and_matches_the_python_api(small_server, small_llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    settings = {
        "model": "SmolLM2-135M-Instruct",
        "messages": question,
        "temperature": 0.3,
        "seed": 4,
        "max_tokens": 40,
    }
    chunks = list(small_server.client.chat.completions.create(**settings, stream=True))
    whole = small_server.client.chat.completions.create(**settings)
    (expected,) = small_llm.chat(question, SamplingParams(temperature=0.3, seed=4, max_tokens=40))[0].outputs
    assert "Paris" in expected.text
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert whole.choices[0].message.content == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        expected.finish_reason
    ]
    assert whole.system_fingerprint == small_llm.fingerprint


def test_models_and_their_names(tiny_server):
    client = tiny_server.client
    assert [model.id for model in client.models.list()] == ["owner/tiny"]
    assert client.models.retrieve("owner/tiny").max_model_len == 4096
    assert client.completions.create(model="tiny", prompt="a").model == "owner/tiny"
    with pytest.raises(openai.NotFoundError, match="owner/tiny"):
        client.completions.create(model="other", prompt="a")
    assert tiny_server.http.get("/health").status_code == 200
    assert tiny_server.http.get("/v1/nothing").json()["error"]["code"] == 404


@pytest.mark.parametrize(("server", "count"), [("small_server", 8), ("tiny_server", 300)])
def test_p_alone_and_in_a_crowd(request, server, count):
    server = request.getfixturevalue(server)
    body = P
    assert at_once(server, [body] * count) == [server.complete(**body)["choices"]] * count


def test_each_seed_gives_its_own_answer_in_a_crowd(small_server):
    bodies = [{"prompt": "Once upon a time", "seed": seed, "top_k": 1024, "logprobs": 0} for seed in range(5)]
    together = at_once(small_server, bodies)
    assert together == [small_server.complete(**body)["choices"] for body in bodies]
    assert len({choices[0]["text"] for choices in together}) == 5


def test_penalised_greedy_requests_among_sampled_ones_in_a_small_pool(tiny_model, tiny_server):
    bodies = [
        {"prompt": [9 + i] * 50, "seed": i, "max_tokens": 150, "ignore_eos": True, "logprobs": 1}
        | {"temperature": i % 2, "top_k": i % 3 * 10, "frequency_penalty": 0.4, "repetition_penalty": 1.2}
        for i in range(16)
    ]
    with serving(tiny_model, "--kv-cache-tokens", 512) as cramped:
        assert at_once(cramped, bodies) == [tiny_server.complete(**body)["choices"] for body in bodies]


def test_a_warm_cache_shows_in_usage_and_nowhere_else(small_server):
    body = P | {"prompt": small_server.post("/tokenize", prompt=sample_text()[:3000])["tokens"][:300]}
    cold, warm = small_server.complete(**body), small_server.complete(**body)
    assert cold["choices"] == warm["choices"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, warm)] == [0, 288]


def test_n_and_several_prompts(tiny_server):
    body = {"prompt": ["one", "two"], "n": 4, "ignore_eos": True}
    seeded = tiny_server.complete(**body, seed=1)
    assert [choice["index"] for choice in seeded["choices"]] == list(range(8))
    assert len({choice["text"] for choice in seeded["choices"]}) == 8
    assert seeded["usage"]["completion_tokens"] == 8 * 16
    assert tiny_server.complete(**body, seed=1)["choices"] == seeded["choices"]
    assert len({choice["text"] for _ in range(2) for choice in tiny_server.complete(**body)["choices"]}) == 16
    replay = tiny_server.complete(prompt="two", ignore_eos=True, seed=seeded["choices"][6]["seed"])
    assert replay["choices"][0]["text"] == seeded["choices"][6]["text"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["é one", "two"], "logprobs": 3, "echo": True, "stop": ["ab", "Q"]}),
        (
            "/v1/completions",
            {"prompt": [5, 6], "stop": "e", "include_stop_str_in_output": True, "prompt_logprobs": 1},
        ),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2, "stop": "zz"}),
    ],
)
def test_chunks_join_to_the_unstreamed_reply(tiny_server, path, body):
    body = body | {"n": 3, "seed": 7, "max_tokens": 60, "return_token_ids": True}
    whole = tiny_server.post(path, **body)
    *chunks, last = tiny_server.stream(path, **body, stream_options={"include_usage": True})
    joined = {}
    for (choice,) in (chunk["choices"] for chunk in chunks):
        assert not joined.get(choice["index"], {}).get("finish_reason")
        renamed = {"message" if key == "delta" else key: value for key, value in choice.items()}
        joined[choice["index"]] = join(joined.get(choice["index"]), renamed)
    assert [joined[index] for index in sorted(joined)] == whole["choices"]
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_a_stop_that_spans_tokens_or_lies_inside_one(small_server):
    body = P | {"logprobs": None}
    assert small_server.complete(**body)["choices"][0]["text"].startswith(" four, five, six")
    for stop, text in [("r, fi", " fou"), ("iv", " four, f")]:
        choice = small_server.complete(**body, stop=stop)["choices"][0]
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text, "stop", stop)
    pieces = [
        chunk["choices"][0]["text"] for chunk in small_server.stream("/v1/completions", **body, stop="r, X")
    ]
    assert pieces[:3] == [" fou", "", "r, five"]


def test_scoring_with_echo(small_server):
    made = small_server.complete(
        prompt="one, two,", seed=0, logprobs=5, top_k=1, echo=True, return_token_ids=True
    )
    (choice,) = made["choices"]
    scored = small_server.complete(
        prompt=choice["prompt_token_ids"] + choice["token_ids"], echo=True, logprobs=5, max_tokens=0
    )
    assert scored["usage"]["completion_tokens"] == 0
    assert [scored["choices"][0][key] for key in ("text", "logprobs")] == [choice["text"], choice["logprobs"]]
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][0] is None and len(logprobs["top_logprobs"][-1]) == 5
    assert all(
        choice["text"].startswith(t, at)
        for t, at in zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
    )


def test_a_chat_answer_is_never_empty_and_its_seed_replays_it(small_server):
    body = {
        "temperature": 0.8,
        "logit_bias": {"2": 100},
        "return_token_ids": True,
        "truncate_prompt_tokens": 200,
    }
    (choice,) = small_server.chat("Review this:\n" + sample_text()[:2000], **body)["choices"]
    assert choice["message"]["content"].strip() and choice["finish_reason"] == "stop"
    assert len(choice["prompt_token_ids"]) == 200
    assert (
        small_server.post("/detokenize", tokens=choice["token_ids"][:-1])["prompt"]
        == choice["message"]["content"]
    )
    assert small_server.chat("Review this:\n" + sample_text()[:2000], **body, seed=choice["seed"])[
        "choices"
    ] == [choice]


def test_streams_of_one_long_prompt_interleave(tiny_server):
    body = {
        "prompt": [[7] * 3000] * 4,
        "max_tokens": 40,
        "ignore_eos": True,
        "stream_options": {"include_usage": True},
    }
    *chunks, last = tiny_server.stream("/v1/completions", **body)
    assert {chunk["choices"][0]["index"] for chunk in chunks[:8]} == {0, 1, 2, 3}
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 3 * 2976


def test_the_context_limit(tiny_server):
    (choice,) = tiny_server.complete(prompt=[5] * 4095, return_token_ids=True, ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]) == (
        1,
        "length",
        "max_model_len",
    )
    for length in (4096, 4097):
        response = tiny_server.http.post("/v1/completions", json={"prompt": [5] * length, "stream": True})
        assert response.status_code == 400
        assert f"has {length} tokens, but the context limit is 4096" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": ""}, "non-empty"),
        ({"prompt": []}, "at least one"),
        ({"prompt": None}, "must be a string"),
        ({"prompt": [tiny.TOKENS]}, f"from 0 to {tiny.TOKENS - 1}"),
        ({"prompt": ["a", 5]}, "must be a list"),
        ({"logit_bias": {str(tiny.TOKENS): 1}}, f"from 0 to {tiny.TOKENS - 1}"),
        ({"logit_bias": {"the": 1}}, "token ids"),
        ({"stop_token_ids": [-1]}, "from 0"),
        ({"seed": 2**64}, str(2**64 - 1)),
        ({"temperature": 2.5}, "from 0 to 2"),
        ({"temperature": float("nan")}, "from 0 to 2"),
        ({"temperature": "hot"}, "from 0 to 2"),
        ({"top_p": -1}, "from 0 to 1"),
        ({"top_k": 2**40}, "from -1"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"max_tokens": 0}, "from 1"),
        ({"min_tokens": 17}, "from 0 to 16"),
        ({"n": 10**9}, "--max-n"),
        ({"logprobs": 101}, "from 0 to 100"),
        ({"stop": [5]}, "non-empty"),
        ({"stream": "yes"}, "boolean"),
        ({"suffix": "end"}, "not supported"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "one of"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"top_logprobs": 2, "messages": HELLO}, "needs logprobs"),
    ],
    ids=str,
)
def test_a_bad_request_names_its_field(tiny_server, change, words):
    path = "/v1/chat/completions" if "messages" in change else "/v1/completions"
    response = tiny_server.http.post(path, content=json.dumps({"prompt": "a", "stream": True} | change))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert error["param"].startswith(next(iter(change))) and error["message"].startswith(error["param"])
    assert words in error["message"]


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a":' + b"[" * 10**5], ids=len
)
def test_a_body_that_is_no_json_object(tiny_server, body):
    response = tiny_server.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def test_nulls_unknown_fields_and_untidy_messages_are_fine(tiny_server):
    untidy = [{"role": "developer", "content": "a"}, {"role": "user", "content": None, "name": None}]
    tidy = [{"role": "system", "content": "a"}, {"role": "user", "content": ""}]
    found = tiny_server.chat(
        untidy, seed=1, max_completion_tokens=5, stop=None, tools=[], user="u", novelty=1
    )
    assert found["choices"] == tiny_server.chat(tidy, seed=1, max_tokens=5)["choices"]


def test_tokenize_and_detokenize(small_server):
    tokens = small_server.post("/tokenize", messages=HELLO)["tokens"]
    assert (
        tokens
        == small_server.chat(HELLO, max_tokens=1, return_token_ids=True)["choices"][0]["prompt_token_ids"]
    )
    assert small_server.post("/detokenize", tokens=tokens)["prompt"].endswith(
        "Hello<|im_end|>\n<|im_start|>assistant\n"
    )
    assert small_server.http.post("/detokenize", json={"tokens": [10**6]}).status_code == 400


def test_health_checks_go_on_while_a_huge_prompt_is_tokenized(small_server):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(small_server.http.post, "/v1/completions", json={"prompt": sample_text() * 17})
        answered = 0
        while not huge.done():
            answered += small_server.http.get("/health").status_code == 200
    assert huge.result().status_code == 400
    assert answered > 20


def test_a_numerical_fault_is_an_error_on_the_wire(tmp_path):
    def spoil(weights):
        weights["model.embed_tokens.weight"][77] = np.inf

    with serving(tiny.write_model(tmp_path, edit=spoil)) as server:
        body = {"prompt": "a", "logit_bias": {"77": 100}}
        assert server.http.post("/v1/completions", json=body).status_code == 500
        with pytest.raises(openai.APIError, match="not finite"):
            list(server.client.completions.create(model="", stream=True, **body))
