import json
import random
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from elinvar import RequestError, SamplingParams
from elinvar.server.protocols.triton import codec
from tests.support import tiny
from tests.support.server import wait_until
from tests.support.triton import infer, streaming, tensors

P = "one, two, three,"
ENDLESS = {"input_ids": [5], "request_output_len": 4000, "streaming": True, "num_return_sequences": 50}


def http_client(server):
    return tritonclient.http.InferenceServerClient(server.url.removeprefix("http://"))


def test_health_metadata_and_config_on_both_transports(tiny_server):
    with (
        tritonclient.grpc.InferenceServerClient(tiny_server.grpc_address) as rpc,
        http_client(tiny_server) as http,
    ):
        for client in (rpc, http):
            assert (
                client.is_server_live()
                and client.is_server_ready()
                and client.is_model_ready("ensemble", "1")
            )
            assert not client.is_model_ready("other")
            with pytest.raises(InferenceServerException, match="Request for unknown model"):
                client.get_model_metadata("other")
        assert rpc.get_server_metadata(as_json=True) == http.get_server_metadata()
        assert rpc.get_model_repository_index(as_json=True)["models"] == http.get_model_repository_index()
        first = rpc.get_model_metadata("tensorrt_llm").inputs[0]
        assert (first.name, first.datatype, list(first.shape)) == ("input_ids", "INT32", [-1, -1])
        config = rpc.get_model_config("ensemble").config
        assert config.model_transaction_policy.decoupled and config.input[0].data_type == 13
        assert http.get_model_config("ensemble")["input"][0]["data_type"] == "TYPE_STRING"


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_text_in_every_way(small_server, model):
    values = {"text_input": P, "max_tokens": 6, "temperature": 5.0}
    assert infer(small_server, model, **values)["text_output"] == [P + " four, five, six,"]
    with streaming(small_server) as stream:
        stream.send("a", model, **values, stream=True)
        responses = stream.until_final()
    assert [response["text_output"] for response in responses] == [
        [" four"],
        [","],
        [" five"],
        [","],
        [" six"],
        [","],
    ]
    assert responses[-1]["finish_reason"] == ["length"]
    with http_client(small_server) as client:
        for binary in (True, False):
            wanted = [tritonclient.http.InferRequestedOutput("text_output", binary_data=binary)]
            result = client.infer(
                model, tensors(tritonclient.http, **values, exclude_input_in_output=True), outputs=wanted
            )
            assert result.as_numpy("text_output").astype(str).tolist() == [" four, five, six,"]
    body = {
        "text_input": P,
        "bad_words": "",
        "stop_words": ["", "iv"],
        "parameters": {"max_tokens": 6, "unknown": 1},
    }
    assert small_server.post(f"/v2/models/{model}/generate", **body)["text_output"] == P + " four, fiv"
    lines = small_server.http.post(
        f"/v2/models/{model}/generate_stream", json=body | {"stream": True}
    ).text.split("data: ")
    assert [json.loads(line)["text_output"] for line in lines[1:]] == [" four", ",", " fiv"]


def test_four_streams_of_one_long_prompt_interleave(tiny_server):
    with streaming(tiny_server) as stream:
        for request_id in "abcd":
            stream.send(
                request_id, "tensorrt_llm", input_ids=[9] * 3000, request_output_len=40, streaming=True
            )
        order = [response["id"] for response in stream.until_final(4)]
    assert len(order) == 160
    assert max(map(order.index, "abcd")) < min(len(order) - 1 - order[::-1].index(name) for name in "abcd")
    assert set(order[:20]) == set("abcd")


def test_concurrent_seeds_give_their_own_answers(small_server):
    values = {
        "text_input": "Once upon a time",
        "max_tokens": 16,
        "top_k": 1024,
        "top_p": 1.0,
        "temperature": 1.0,
    }
    with streaming(small_server) as stream:
        for seed in range(5):
            stream.send(str(seed), **values, random_seed=seed)
        together = {int(response["id"]): response["text_output"][0] for response in stream.until_final(5)}
    assert together == {seed: infer(small_server, **values, seed=seed)["text_output"][0] for seed in range(5)}
    assert len(set(together.values())) == 5
    assert infer(small_server, **values)["seed"] != infer(small_server, **values)["seed"]


def test_rows_and_sequences_arrive_separately_with_one_final_flag(tiny_server, tiny_llm):
    values = {
        "input_ids": np.array([[5, 6, 7], [8, 9, 0]], np.int32),
        "input_lengths": np.array([[3], [2]], np.uint32),
        "request_output_len": np.array([[4], [6]], np.uint32),
        "runtime_top_p": 1.0,
        "random_seed": 4,
        "num_return_sequences": 2,
        "return_log_probs": True,
        "pad_id": 1,
    }
    with streaming(tiny_server) as stream:
        stream.send("a", "tensorrt_llm", **values)
        responses = stream.until_final()
    found = {(r["batch_index"][0][0], r["sequence_index"][0][0]): r for r in responses}
    assert len(responses) == len(found) == 4
    for row, (prompt, length) in enumerate([([5, 6, 7], 4), ([8, 9], 6)]):
        params = SamplingParams(n=2, seed=4, max_tokens=length, ignore_eos=True, logprobs=0)
        for sample in tiny_llm.generate(prompt, params)[0].outputs:
            response = found[row, sample.index]
            assert response["output_ids"] == [[prompt + sample.token_ids]]
            assert response["output_log_probs"] == [[[score.logprob for score in sample.logprobs]]]
            assert response["cum_log_probs"][0] == [
                np.float32(sum(score.logprob for score in sample.logprobs))
            ]
    stacked = infer(tiny_server, "tensorrt_llm", **values)
    assert stacked["sequence_length"] == [[7], [7], [8], [8]]
    assert stacked["output_ids"][0] == [[*found[0, 0]["output_ids"][0][0], 1]]


def test_word_lists_biases_and_end_id(tiny_server):
    def ids(**values):
        base = {"input_ids": [5], "request_output_len": 12, "exclude_input_in_output": True}
        return infer(tiny_server, "tensorrt_llm", **base, **values)["output_ids"][0][0]

    plain = ids()
    words = np.array([[[99, plain[2], plain[3]], [1, 3, -1]]], np.int32)
    assert ids(stop_words_list=words) == plain[:4]
    assert ids(bad_words_list=words)[:3] == plain[:3] and ids(bad_words_list=words)[3] != plain[3]
    bias = np.zeros((1, tiny.TOKENS), np.float32)
    bias[0, 50] = np.inf
    assert ids(embedding_bias=bias) == [50] * 12
    assert ids(embedding_bias=bias, end_id=50, allow_empty=True) == [50]
    assert len(ids(embedding_bias=bias, end_id=50, min_length=5)) == 6
    text = {
        "text_input": "a",
        "max_tokens": 3,
        "embedding_bias_words": ["x"],
        "embedding_bias_weights": [50.0],
    }
    assert infer(tiny_server, **text)["text_output"] == ["axxx"]
    assert infer(tiny_server, **text, bad_words=["xx"])["text_output"][0][1:3] != "xx"


def test_penalties_count_the_prompt_too(tiny_server):
    values = {"input_ids": [50] * 30, "request_output_len": 1, "frequency_penalty": -2.0}
    assert infer(tiny_server, "tensorrt_llm", **values)["output_ids"][0][0][-1] == 50


def test_beams_come_together(tiny_server, tiny_llm):
    params = SamplingParams(beam_width=3, n=3, max_tokens=7, length_penalty=0, allow_empty=False)
    expected = [beam.text for beam in tiny_llm.generate(P, params)[0].outputs]
    with streaming(tiny_server) as stream:
        stream.send("a", text_input=P, max_tokens=7, beam_width=3, stream=True)
        assert [response["text_output"] for response in stream.until_final()] == [expected]
    assert infer(tiny_server, text_input=P, max_tokens=7, beam_width=3)["text_output"] == [
        P + text for text in expected
    ]


def test_an_error_leaves_the_stream_alive_unless_asked(tiny_server):
    with streaming(tiny_server) as stream:
        stream.send("bad", text_input=P, max_tokens=3, top_p=7.0)
        stream.send("unknown", "other", text_input=P, max_tokens=3)
        stream.send("good", text_input=P, max_tokens=3)
        stream.client.stop_stream()
        responses = stream.until_final(3)
    assert sorted(response.get("error", "fine")[:9] for response in responses) == [
        "Request f",
        "fine",
        "top_p mus",
    ]
    with streaming(tiny_server, {"triton_grpc_error": "true"}) as stream:
        stream.send("bad", text_input=P)
        _, error = stream.arrived.get(timeout=60)
    assert (error.status(), error.message()) == ("StatusCode.INVALID_ARGUMENT", "max_tokens is required")


def test_cancelling_by_stop_and_by_ending_the_call(tiny_server):
    cancelled = 'elinvar_finished_samples_total{reason="cancelled"}'
    before = tiny_server.metrics().get(cancelled, 0)
    with streaming(tiny_server) as stream:
        stream.send("a", "tensorrt_llm", **ENDLESS)
        stream.next()
        stream.send("a", "tensorrt_llm", input_ids=[0], request_output_len=0, stop=True)
        assert stream.until_final()[-1] == {"id": "a", "final": True}
        stream.send("b", "tensorrt_llm", **ENDLESS)
        assert stream.next()["id"] == "b"
    wait_until(tiny_server.is_idle)
    assert tiny_server.metrics()[cancelled] == before + 100


@pytest.mark.parametrize("stopped", [False, True])
def test_two_live_requests_with_one_id_are_both_answered_or_both_stopped(tiny_server, stopped):
    path = "/v2/models/tensorrt_llm/generate"
    bodies = [
        {"id": request_id, "input_ids": [token], "request_output_len": 300, "seed": 1}
        for request_id, token in (("same", 5), ("same", 6), ("other", 7))
    ]
    expected = [tiny_server.post(path, **body) for body in bodies]
    assert expected[0] != expected[1]
    if stopped:
        expected[:2] = [{"error": "the request was cancelled"}] * 2
    worker = tiny_server.worker()
    with ExitStack() as open_streams:
        # A stream opens once its request is submitted, and none can end while the worker is suspended.
        worker.suspend()
        try:
            streams = [
                open_streams.enter_context(tiny_server.http.stream("POST", f"{path}_stream", json=body))
                for body in bodies
            ]
            if stopped:
                tiny_server.post(path, id="same", stop=True)
        finally:
            worker.resume()
        assert [json.loads(stream.read().removeprefix(b"data: ")) for stream in streams] == expected


@pytest.mark.parametrize(
    ("name", "datatype", "shape", "data", "words"),
    [
        ("text_input", "INT32", [1, 1], bytes(4), "must be BYTES"),
        ("text_input", "TEXT", [1, 1], bytes(4), "datatype"),
        ("text_input", "BYTES", [1, 1], b"\x09\0\0\0ab", "length prefix"),
        ("text_input", "BYTES", [1, 1], b"\x01\0\0\0\xff", "UTF-8"),
        ("text_input", "BYTES", [1, 2], b"\x01\0\0\0a", "needs 2"),
        ("text_input", "BYTES", [0, 1], b"", "0 rows"),
        ("top_k", "INT32", [1, 1], bytes(3), "need 4"),
        ("top_k", "INT32", [1, 2], bytes(8), "must have the shape"),
        ("top_k", "INT32", [3, 1], bytes(12), "3 rows"),
        ("top_k", "INT32", [-1, 2**40], b"", "impossible shape"),
        ("lora_task_id", "UINT64", [1, 1], bytes(8), "not supported"),
    ],
)
def test_malformed_tensors_get_each_transports_error(tiny_server, name, datatype, shape, data, words):
    given = {"text_input": ("BYTES", [1, 1], b"\x01\0\0\0a"), "max_tokens": ("INT32", [1, 1], b"\x01\0\0\0")}
    given[name] = (datatype, shape, data)
    inputs = [{"name": key, "datatype": kind, "shape": dims} for key, (kind, dims, _) in given.items()]
    raw = [content for _, _, content in given.values()]
    with grpc.insecure_channel(tiny_server.grpc_address) as channel, pytest.raises(grpc.RpcError) as caught:
        request = service_pb2.ModelInferRequest(model_name="ensemble", inputs=inputs, raw_input_contents=raw)
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert caught.value.details().startswith(name) and words in caught.value.details()

    sized = [
        each | {"parameters": {"binary_data_size": len(content)}}
        for each, content in zip(inputs, raw, strict=True)
    ]
    header = json.dumps({"inputs": sized}).encode()
    headers = {"Inference-Header-Content-Length": str(len(header))}
    response = tiny_server.http.post(
        "/v2/models/ensemble/infer", content=header + b"".join(raw), headers=headers
    )
    assert (response.status_code, response.json()) == (400, {"error": caught.value.details()})


def test_damaged_requests_are_refused_or_served_and_never_crash(tiny_server):
    rng = random.Random(0)
    values = {
        "text_input": "héllo",
        "max_tokens": 2,
        "stop_words": ["a", "bc"],
        "top_p": 0.5,
        "stream": False,
    }
    body, length = tritonclient.http.InferenceServerClient.generate_request_body(
        tensors(tritonclient.http, **values)
    )
    inputs = tensors(**values)
    message = service_pb2.ModelInferRequest(
        model_name="ensemble",
        inputs=[i._get_tensor() for i in inputs],
        raw_input_contents=[i._get_content() for i in inputs],
    ).SerializeToString()

    def damaged(data):
        at = rng.randrange(len(data))
        return (
            data[:at]
            + rng.choice([b"", b"0", b"-", b"\0", b"\x7f", b"\xff"])
            + data[at + rng.choice([1, 1, 4, 999]) :]
        )

    statuses, codes = set(), set()
    with grpc.insecure_channel(tiny_server.grpc_address) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for _ in range(400):
            headers = {"Inference-Header-Content-Length": str(length)}
            statuses.add(
                tiny_server.http.post(
                    "/v2/models/ensemble/infer", content=damaged(body), headers=headers
                ).status_code
            )
            codes.add(call.future(damaged(message)).code().name)
    assert statuses == {200, 400} and codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}


def test_the_raw_codec_round_trips_or_refuses():
    rng, decoded = random.Random(0), 0
    for _ in range(20_000):
        datatype, shape = rng.choice([*codec.DTYPES]), [rng.randint(-1, 2) for _ in range(rng.randint(0, 3))]
        data = bytes(rng.choices([0, 0, 0, 1], k=rng.choice([0, 1, 2, 4, 5, 8, 9, 16])))
        try:
            tensor = codec.from_raw("t", datatype, shape, data)
        except RequestError:
            continue
        assert (codec.datatype_of(tensor), list(tensor.shape), codec.to_raw(tensor)) == (
            datatype,
            shape,
            data,
        )
        decoded += 1
    assert decoded > 500
