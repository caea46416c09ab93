"""Limits, keys, TLS, logs and metrics."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import httpx
import pytest
import tritonclient.grpc
import trustme
from jetstream.core.proto import jetstream_pb2
from tritonclient.utils import InferenceServerException

from tests.support import tiny
from tests.support.connections import open_request
from tests.support.server import serving, wait_until
from tests.support.triton import decode, infer, tensors

LIMITS = {"body-bytes": 5000, "json-depth": 5, "prompt-chars": 300, "input-tokens": 200, "n": 3, "prompts": 2}
LIMITS |= {"stop-strings": 2, "stop-chars": 4, "queued-requests": 1, "num-seqs": 2}


@pytest.fixture(scope="module")
def strict(tiny_model):
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    others = [
        "--keep-alive-seconds",
        0.05,
        "--log-format",
        "json",
        "--log-prompts",
        "--allowed-origins",
        "http://Friend:80/",
    ]
    with serving(tiny_model, *flags, *others, "--worker-timeout", 200) as server:
        yield server


def accepted(server):
    return server.metrics().get('elinvar_requests_total{protocol="openai"}', 0)


@pytest.mark.parametrize(
    ("change", "status", "flag"),
    [
        ({"user": "a" * 5000}, 413, "body-bytes"),
        ({"user": [[[[[1]]]]]}, 400, "json-depth"),
        ({"prompt": "a" * 301}, 400, "prompt-chars"),
        ({"prompt": "a" * 201}, 400, "input-tokens"),
        ({"n": 4}, 400, "n"),
        ({"prompt": ["a"] * 3}, 400, "prompts"),
        ({"prompt": ["a"] * 2, "n": 2}, 400, "queued-requests"),
        ({"stop": ["a", "b", "c"]}, 400, "stop-strings"),
        ({"stop": "abcde"}, 400, "stop-chars"),
    ],
)
def test_each_limit_names_its_flag(strict, change, status, flag):
    response = strict.http.post("/v1/completions", json={"prompt": "a"} | change)
    assert response.status_code == status and f"--max-{flag}" in response.json()["error"]["message"]


def test_brackets_in_text_are_not_nesting_and_a_chunked_body_is_counted(strict):
    assert strict.complete(prompt='\\"[[[[[[{{{{\\', user=[[[[1]]]])["choices"]
    assert strict.http.post("/generate", content=iter([b" " * 3000] * 2)).status_code == 413
    with pytest.raises(grpc.RpcError) as caught:
        decode(strict, "a" * 5000)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_full_queue_refuses_in_each_protocols_form_and_waiting_streams_get_comments(strict):
    with (
        strict.paused(),
        strict.http.stream(
            "POST", "/v1/completions", json={"prompt": "a", "n": 3, "stream": True}
        ) as waiting,
    ):
        lines = waiting.iter_lines()
        assert next(lines) == ": keep-alive"
        bodies = {"/v1/completions": {"prompt": "a"}, "/generate": {"inputs": "a"}}
        bodies["/v2/models/ensemble/generate"] = {"text_input": "a", "max_tokens": 1}
        responses = [strict.http.post(path, json=body) for path, body in bodies.items()]
        assert [(r.status_code, r.headers["retry-after"]) for r in responses] == [(429, "1")] * 3
        assert responses[1].json()["error_type"] == "overloaded"
        with pytest.raises(grpc.RpcError) as caught:
            decode(strict, "a")
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    wait_until(lambda: strict.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200)


def test_other_origins_are_refused_unless_allowed(strict, tiny_server):
    def post(server, origin):
        response = server.http.post("/v1/completions", content='{"prompt": "a"}', headers={"origin": origin})
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert post(tiny_server, "http://friend") == post(strict, "http://stranger") == (403, None)
    assert post(tiny_server, tiny_server.url) == (200, None)
    assert post(strict, "http://friend") == (200, "http://friend")


def test_a_request_is_one_log_line_whatever_its_text(strict, tiny_server):
    forged = 'x"\n2026-01-01 INFO request id=forged\x1b[2J\u2028'
    for server in (strict, tiny_server):
        reply = server.post(
            "/v2/models/ensemble/generate",
            text_input="a secret" + forged,
            max_tokens=2,
            id=forged,
            seed=987654,
        )
        wait_until(lambda server=server: "987654" in server.log())
        assert "\x1b" not in server.log() and not any(
            line.startswith("2026-01-01") for line in server.log().splitlines()
        )
    assert "a secret" not in tiny_server.log()
    (record,) = [
        record for record in map(json.loads, strict.log().splitlines()) if record.get("seed") == [987654]
    ]
    assert (record["id"], record["prompt"], record["protocol"]) == (forged, ["a secret" + forged], "triton")
    assert (record["output_tokens"], record["finish_reason"]) == (2, [reply["finish_reason"]])


def test_refusals_and_request_ids_are_logged_on_every_protocol(strict):
    def logged(request_id):
        def find():
            lines = map(json.loads, strict.log().splitlines())
            return [line for line in lines if line.get("request_id") == request_id]

        (line,) = wait_until(find)
        return line.get("status", line["message"])

    requests = [
        ("/v1/completions", {"prompt": "a"}, "request"),
        ("/v1/completions", {"prompt": "a", "n": 4}, 400),
        ("/v1/messages", {}, 400),
        ("/generate_stream", {"inputs": "a" * 301}, 400),
        ("/v2/models/none/infer", {}, 404),
        ("/none", {}, 404),
        ("/livez", {}, 405),
    ]
    for number, (path, body, outcome) in enumerate(requests):
        response = strict.http.post(path, json=body, headers={"X-Request-Id": f'http "{number}"'})
        assert logged(response.headers["x-request-id"]) == logged(f'http "{number}"') == outcome
    odd = strict.http.get("/none", headers={"X-Request-Id": b"a\tb\xff" + b"c" * 9000})
    assert odd.headers["x-request-id"] == "a%09b%FF" + "c" * 252
    assert "x-request-id" not in strict.http.get("/livez").headers

    good = jetstream_pb2.DecodeRequest(text_content={"text": "a"}, max_tokens=1).SerializeToString()
    calls = [
        ("Decode", good, "request"),
        ("Decode", b"", 400),
        ("Decode", bytes(6000), 400),
        ("No", b"", 501),
    ]
    with grpc.insecure_channel(strict.grpc_address) as channel:
        for number, (method, message, outcome) in enumerate(calls):
            stub = channel.unary_stream(f"/jetstream_proto.Orchestrator/{method}")
            call = stub(message, metadata=[("x-request-id", f"grpc {number}")])
            with suppress(grpc.RpcError):
                list(call)
            assert logged(f"grpc {number}") == outcome
            assert dict(call.initial_metadata())["x-request-id"] == f"grpc {number}"
    assert call.code() == grpc.StatusCode.UNIMPLEMENTED


def test_metrics_count_what_happened(tiny_server):
    before = tiny_server.metrics()
    for _ in range(2):
        list(tiny_server.stream("/v1/completions", prompt=[123] * 70, max_tokens=5, ignore_eos=True))
    grown = {
        name.removeprefix("elinvar_"): value - before.get(name, 0)
        for name, value in tiny_server.metrics().items()
    }
    assert grown['finished_samples_total{reason="length"}'] == grown["time_to_first_token_seconds_count"] == 2
    assert (
        grown["token_pause_seconds_count"],
        grown["cached_tokens_total"],
        grown['tokens_total{kind="prompt"}'],
    ) == (8, 64, 140)
    assert not any(name.startswith("tgi_") for name in before)


def test_a_salt_keeps_caches_apart_and_changes_no_answer(tiny_server):
    replies = [
        tiny_server.complete(prompt=[124] * 70, seed=0, cache_salt=salt)
        for salt in ("a", "b", None, "None", "a")
    ]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 0, 0, 64]
    assert all(reply["choices"] == replies[0]["choices"] for reply in replies)


def test_clients_that_vanish_or_stop_reading_or_ask_for_much_delay_nobody(tmp_path):
    """Each of these would hold its place for a million tokens."""
    folder = tiny.write_model(tmp_path, max_position_embeddings=2**20, num_hidden_layers=1)
    endless = {"max_tokens": 10**6, "ignore_eos": True}
    with serving(folder, "--max-num-seqs", 8, "--max-num-batched-tokens", 64) as server:
        clients = [
            open_request(server, prompt=[3 + i] * (5 if i < 4 else 5000), stream=i % 2 == 0, **endless)
            for i in range(100)
        ]
        wait_until(lambda: accepted(server) == 100)
        for client in clients:
            client.close()
        wait_until(lambda: server.metrics().get('elinvar_finished_samples_total{reason="cancelled"}') == 100)
        assert server.is_idle()

        with open_request(server, prompt="a", n=200, logprobs=20, stream=True, **endless):
            wait_until(lambda: server.metrics()["elinvar_token_pause_seconds_count"] > 15_000)
            with ThreadPoolExecutor(3) as pool:
                assert all(pool.map(lambda _: server.complete(prompt="b")["choices"], range(3)))
        wait_until(server.is_idle)


def test_the_key_and_tls_guard_http_and_grpc(tiny_model, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "chain")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    flags = ["--ssl-certfile", tmp_path / "chain", "--ssl-keyfile", tmp_path / "key"]
    trust = ssl.create_default_context(cafile=tmp_path / "ca")
    with (
        serving(tiny_model, *flags, env={"ELINVAR_API_KEY": "sesame\r\n"}) as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False) as http,
        tritonclient.grpc.InferenceServerClient(
            server.grpc_address, ssl=True, root_certificates=tmp_path / "ca"
        ) as rpc,
    ):
        for path in ("/health", "/livez", "/ping", "/", "/v2/health/ready"):
            assert http.get(path).status_code == 200
        for path in ("/v1/models", "/info", "/metrics", "/v2"):
            keys = [
                {},
                {"authorization": "Bearer sesam"},
                {"authorization": "Bearer sesame"},
                {"x-api-key": "sesame"},
            ]
            assert [http.get(path, headers=key).status_code for key in keys] == [401, 401, 200, 200]
        for path in (
            "/",
            "/v1/completions",
            "/tokenize",
            "/invocations",
            "/generate_stream",
            "/v2/models/ensemble/infer",
        ):
            assert http.post(path, json={}).status_code == 401
        assert rpc.is_server_ready()
        inputs = tensors(text_input="a", max_tokens=1)
        assert (
            rpc.infer("ensemble", inputs, headers={"authorization": "Bearer sesame"})
            .as_numpy("text_output")
            .size
            == 1
        )
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            rpc.infer("ensemble", inputs)
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            infer(server, text_input="a", max_tokens=1)
        assert "sesame" not in server.banner + server.log()
