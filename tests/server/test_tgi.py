import json

import pytest
import text_generation
from huggingface_hub import InferenceClient

from elinvar.tools.bench.prompts import sample_text
from tests.support import tiny
from tests.support.server import wait_until

P = "one, two, three,"


def generate(server, inputs=P, **parameters):
    return server.post(
        "/generate", inputs=inputs, parameters={"max_new_tokens": 8, "details": True} | parameters
    )


def stream(server, inputs=P, **parameters):
    response = server.http.post("/generate_stream", json={"inputs": inputs, "parameters": parameters})
    assert response.status_code == 200 and response.headers["x-accel-buffering"] == "no"
    return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data:")]


def test_the_text_generation_client(small_server):
    client = text_generation.Client(small_server.url, timeout=100)
    whole = client.generate(P, max_new_tokens=6, decoder_input_details=True, top_n_tokens=2)
    assert (whole.generated_text, whole.details.finish_reason, whole.details.seed) == (
        " four, five, six,",
        "length",
        None,
    )
    assert [token.text for token in whole.details.prefill] == ["one", ",", " two", ",", " three", ","]
    assert (
        whole.details.prefill[0].logprob is None and whole.details.top_tokens[0][0] == whole.details.tokens[0]
    )
    events = list(client.generate_stream(P, max_new_tokens=6))
    assert [event.token for event in events] == whole.details.tokens
    assert [event.generated_text for event in events] == [None] * 5 + [whole.generated_text]
    with pytest.raises(text_generation.errors.ValidationError, match="watermark is not supported"):
        client.generate(P, watermark=True)


def test_the_hub_client(small_server):
    client = InferenceClient(small_server.url, token="unused")
    settings = {"max_new_tokens": 9, "temperature": 0.7, "seed": 3, "return_full_text": False}
    whole = client.text_generation(P, details=True, **settings)
    assert whole.details.seed == 3
    assert "".join(client.text_generation(P, stream=True, **settings)) == whole.generated_text
    talk = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "seed": 1}
    pieces = [chunk.choices[0].delta.content for chunk in client.chat_completion(**talk, stream=True)]
    assert "".join(pieces) == client.chat_completion(**talk).choices[0].message.content


@pytest.mark.slow
def test_a_long_truncated_prompt_never_gets_an_empty_answer(small_server):
    """The prompt closes a turn, so the model's first choice is often to end."""
    review = (
        "Review this code:\n"
        + sample_text()[:15_000]
        + "<|im_end|>\n<|im_start|>assistant\nIt looks good. Let me know if you have any other questions!"
    )
    settings = {"temperature": 0.8, "truncate": 3072, "max_new_tokens": 3072, "details": True, "stop": [" "]}
    texts = [
        stream(small_server, review, **settings, seed=seed, allow_empty=True)[-1]["generated_text"]
        for seed in range(12)
    ]
    events = stream(small_server, review, **settings | {"stop": ["e"]}, seed=texts.index(""))
    last = events[-1]
    assert last["generated_text"].strip() and last["details"]["input_length"] == 3072
    assert last["generated_text"] == "".join(e["token"]["text"] for e in events if not e["token"]["special"])
    unseeded = stream(small_server, review, **settings)
    assert stream(small_server, review, **settings, seed=unseeded[-1]["details"]["seed"]) == unseeded
    wait_until(lambda: f"seed={unseeded[-1]['details']['seed']} " in small_server.log())


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1.0}, False),
        ({"temperature": 0, "top_k": 5}, False),
        ({"do_sample": True}, True),
        ({"top_p": 1.0}, True),
        ({"typical_p": 0.5}, True),
    ],
)
def test_what_turns_sampling_on(tiny_server, parameters, samples):
    replies = [generate(tiny_server, **parameters) for _ in range(2)]
    assert (replies[0] != replies[1]) == (replies[0]["details"]["seed"] is not None) == samples


def test_a_stop_stays_in_the_text_also_inside_a_token(small_server):
    reply = generate(small_server, stop=["iv"])
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" four, fiv", "stop_sequence")
    assert [token["text"] for token in reply["details"]["tokens"]] == [" four", ",", " fiv"]
    assert generate(small_server, stop=["iv"], max_new_tokens=3)["details"]["finish_reason"] == "length"


def test_the_end_token_is_streamed_but_not_in_the_text(small_server):
    chat = small_server.post(
        "/chat_tokenize", messages=[{"role": "user", "content": "What is the capital of France?"}]
    )
    *_, last = stream(small_server, chat["templated_text"], details=True)
    assert (last["token"]["text"], last["token"]["special"], last["details"]["finish_reason"]) == (
        "<|im_end|>",
        True,
        "eos_token",
    )
    assert (
        last["details"]["input_length"] == len(chat["tokenize_response"])
        and "<|" not in last["generated_text"]
    )


def test_best_of_keeps_the_likeliest(tiny_server):
    details = generate(tiny_server, do_sample=True, best_of=4)["details"]
    means = [
        sum(t["logprob"] for t in d["tokens"]) / len(d["tokens"])
        for d in (details, *details["best_of_sequences"])
    ]
    assert len(means) == 4 and means[0] == max(means)
    assert (
        generate(tiny_server, do_sample=True, seed=details["seed"])["details"]["tokens"] == details["tokens"]
    )


def test_the_frequency_penalty_weighs_a_tokens_share_of_the_whole_text(small_server):
    ahead = generate(small_server, "a a", max_new_tokens=1, top_n_tokens=5)["details"]["top_tokens"][0]
    penalised = generate(small_server, "a a", max_new_tokens=1, frequency_penalty=-2)["details"]["tokens"][0]
    assert penalised == max(ahead, key=lambda token: token["logprob"] + (token["text"] in ("a", " a")))


def test_the_other_routes(tiny_server):
    body = {"inputs": P, "parameters": {"max_new_tokens": 4, "truncate": 2}}
    response = tiny_server.http.post("/generate", json=body)
    assert (response.headers["x-prompt-tokens"], response.headers["x-generated-tokens"]) == ("2", "4")
    assert int(response.headers["x-total-time"]) >= int(response.headers["x-inference-time"])
    for path in ("/", "/invocations"):
        assert tiny_server.post(path, **body) == [{"generated_text": P + response.json()["generated_text"]}]
    assert tiny_server.post("/invocations", prompt="a")["object"] == "text_completion"
    assert [(t["text"], t["start"], t["stop"]) for t in tiny_server.post("/tokenize", inputs="one two")] == [
        ("one", 0, 3),
        (" two", 3, 7),
    ]
    info = tiny_server.http.get("/info").json()
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (
        "owner/tiny",
        4095,
        4096,
    )
    assert [tiny_server.http.get(path).status_code for path in ("/", "/ping")] == [200, 200]
    assert tiny_server.post("/tokenize", inputs=tiny.SPECIAL[tiny.END])[0]["id"] == tiny.END


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 4095},
        {"temperature": -1},
        {"best_of": 0},
        {"top_n_tokens": 999},
        {"truncate": 0},
        {"adapter_id": "a"},
        {"grammar": {"type": "regex", "value": "("}},
    ],
    ids=str,
)
def test_errors_are_422_or_an_event(tiny_server, parameters):
    response = tiny_server.http.post("/generate", json={"inputs": P, "parameters": parameters})
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert response.json()["error"].startswith(f"Input validation error: {next(iter(parameters))} ")
    assert [event["error_type"] for event in stream(tiny_server, **parameters)] == ["validation"]
