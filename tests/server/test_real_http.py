"""HTTP as it is really sent: compressed, with offers to upgrade, to untidy paths, and through a proxy."""

import gzip
import http.client
import json
import random
import socket
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack
from pathlib import Path

import brotli
import grpc
import httpx
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from elinvar.server.limits import Limits
from tests.support.connections import connect
from tests.support.proxy import installed, nginx
from tests.support.server import lines_of, wait_until
from tests.support.triton import Stream, as_lists, infer, tensors

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BODY = json.dumps({"prompt": "one two " * 20, "max_tokens": 5, "seed": 1}).encode()
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "deflate": lambda data: zlib.compress(data, 1),
    "zstd": zstd.compress,
    "br": lambda data: brotli.compress(data, quality=1),
}


@pytest.fixture(scope="module")
def expected(tiny_server):
    return tiny_server.complete(**json.loads(BODY))["choices"]


def post(server, content, encoding, path="/v1/completions"):
    return server.http.post(path, content=content, headers={"content-encoding": encoding})


def streamed_zstd(data):
    """A frame that does not give its size, as Codex writes it."""
    compressor = zstd.ZstdCompressor()
    return compressor.compress(data) + compressor.flush()


def test_a_compressed_body_gives_the_plain_ones_answer(tiny_server, expected):
    bodies = [
        *((name, compress(BODY)) for name, compress in COMPRESSORS.items()),
        *((name, compress(BODY.ljust(300_000))) for name, compress in COMPRESSORS.items()),
        ("X-GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])),
        ("deflate", zlib.compress(BODY, wbits=-15)),
        ("zstd", streamed_zstd(BODY[:9]) + streamed_zstd(BODY[9:])),
        ("gzip, br", brotli.compress(gzip.compress(BODY))),
        ("gzip", iter([gzip.compress(BODY)])),
        ("identity", BODY),
        ("UTF-8", BODY),
    ]
    for encoding, content in bodies:
        assert post(tiny_server, content, encoding).json()["choices"] == expected, encoding
    assert post(tiny_server, gzip.compress(BODY), "gzip", "/invocations").json()["choices"] == expected


def test_an_unknown_encoding_is_refused_by_name(tiny_server):
    for path in ("/v1/completions", "/v1/messages", "/generate", "/v2/models/ensemble/infer"):
        response = post(tiny_server, BODY, "snappy", path)
        assert response.status_code == 415 and "snappy" in response.text
        assert response.headers["accept-encoding"] == "gzip, deflate, zstd, br"
    assert post(tiny_server, BODY, "gzip," * 100).status_code == 415


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_damaged_data_is_refused(tiny_server, encoding):
    whole = COMPRESSORS[encoding](BODY)
    for content in (BODY, whole[:-2], whole + b"more"):
        response = post(tiny_server, content, encoding)
        assert response.status_code == 400 and f"is not valid {encoding}" in response.text
    generator = random.Random(0)
    for _ in range(20):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole))] ^= generator.randrange(1, 256)
        assert post(tiny_server, bytes(damaged), encoding).status_code in (200, 400)


def test_a_body_that_is_not_utf8_is_told_so(tiny_server):
    for content in (gzip.compress(BODY), BODY.decode().encode("utf-16"), '{"prompt": "é"}'.encode("latin-1")):
        assert "is not UTF-8" in post(tiny_server, content, "identity").json()["error"]["message"]


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_the_limit_holds_for_the_decompressed_size(tiny_server, encoding):
    response = post(tiny_server, COMPRESSORS[encoding](BODY.ljust(Limits.max_body_bytes + 1)), encoding)
    assert response.status_code == 413 and "decompressed" in response.text
    assert "--max-body-bytes" in response.text


def compressing_stream(client, algorithm):
    stream = Stream(client)
    client.start_stream(
        lambda result, error: stream.arrived.put((result, error)), compression_algorithm=algorithm
    )
    return stream


def test_decompressed_bytes_take_the_room_of_large_bodies(tiny_server):
    compressed = zstd.compress(BODY.ljust(Limits.max_body_bytes))
    head = b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % Limits.max_body_bytes
    with tritonclient.grpc.InferenceServerClient(tiny_server.grpc_address) as client, ExitStack() as uploads:
        for _ in range(4):
            uploads.enter_context(connect(tiny_server.url)).sendall(head + bytes(Limits.max_body_bytes - 1))
        wait_until(lambda: post(tiny_server, compressed, "zstd").status_code == 429, 20)
        assert post(tiny_server, zstd.compress(BODY), "zstd").status_code == 200
        stream = compressing_stream(client, "gzip")
        stream.send("a", text_input="a" * (1 << 17), max_tokens=1)
        stream.send("b", text_input="a", max_tokens=1)
        time.sleep(0.2)
        uploads.close()
        too_long, short = stream.until_final(2)
        assert "error" in too_long and short["id"] == "b"
    assert post(tiny_server, compressed, "zstd").status_code == 200


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_tritons_client_compresses_on_both_transports(tiny_server, algorithm):
    values = {"text_input": "one two " * 100, "max_tokens": 5}
    plain = infer(tiny_server, **values)["text_output"]
    with tritonclient.http.InferenceServerClient(tiny_server.url.removeprefix("http://")) as client:
        both_ways = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
        result = client.infer("ensemble", tensors(tritonclient.http, **values), **both_ways)
        assert [text.decode() for text in result.as_numpy("text_output").flat] == plain
    with tritonclient.grpc.InferenceServerClient(tiny_server.grpc_address) as client:
        result = client.infer("ensemble", tensors(**values), compression_algorithm=algorithm)
        assert as_lists(result)["text_output"] == plain
        too_large = tensors(text_input="a" * Limits.max_body_bytes)
        with pytest.raises(InferenceServerException, match=r"RESOURCE_EXHAUSTED.*--max-body-bytes"):
            client.infer("ensemble", too_large, compression_algorithm=algorithm)
        stream = compressing_stream(client, algorithm)
        stream.send("a", **values)
        assert stream.until_final()[0]["text_output"] == plain


def test_a_compressed_call_without_the_key_stays_small(tiny_server):
    with grpc.insecure_channel(tiny_server.grpc_address, compression=grpc.Compression.Gzip) as channel:
        ready = channel.unary_unary("/inference.GRPCInferenceService/ModelReady")
        assert ready(b"\x0a\x64" + b"a" * 100) == b""
        with pytest.raises(grpc.RpcError, match="at most 65536 bytes"):
            ready(bytes(1 << 20))


def chunked(data):
    return b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)


def reply_from(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return json.loads(response.read())


@pytest.mark.parametrize("piece_bytes", [1, 7, 10**6])
def test_offers_to_upgrade_are_declined_on_one_connection(tiny_server, expected, piece_bytes):
    start = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    sized = b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
    requests = [
        start + OFFER + sized,
        start + sized,
        start + OFFER + b"Transfer-Encoding: chunked\r\n\r\n" + chunked(BODY),
        start + OFFER + b"Transfer-Encoding: gzip, chunked\r\n\r\n" + chunked(gzip.compress(BODY)),
        start + OFFER + b"Expect: 100-continue\r\n" + sized,
        start + b"Connection: close, upgrade\r\nUpgrade: websocket\r\n" + sized,
    ]
    with connect(tiny_server.url) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request in requests:
            for at in range(0, len(request), piece_bytes):
                client.sendall(request[at : at + piece_bytes])
                time.sleep(0.0001)
            assert reply_from(client)["choices"] == expected
        assert client.recv(1) == b""


def test_the_body_of_an_offer_is_never_taken_for_a_request(tiny_server):
    inner = b"GET /livez HTTP/1.1\r\n\r\n"
    outer = b"POST /nowhere HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (OFFER, len(inner), inner)
    with connect(tiny_server.url) as client, client.makefile("rb") as incoming:
        client.sendall(outer * 50 + b"GET /livez HTTP/1.0\r\n%s\r\n" % OFFER)
        replies = incoming.read()
    assert (replies.count(b"HTTP/1.1 404"), replies.count(b"HTTP/1.1 200")) == (50, 1)


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"HTTP/2"),
        (b"\x16\x03\x01\x02\x00\x01", b"TLS"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"not a proxy"),
        (b"POST / HTTP/1.1\r\n%sContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n" % OFFER, b"Length"),
    ],
)
def test_what_is_not_http_1_is_named(tiny_server, sent, said):
    with connect(tiny_server.url) as client, client.makefile("rb") as incoming:
        client.sendall(sent)
        head, _, message = incoming.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400") and said in message


def test_a_websocket_gets_the_status_on_which_codex_falls_back(tiny_server):
    headers = {"connection": "Upgrade", "upgrade": "websocket", "sec-websocket-key": "a" * 22 + "=="}
    for path in ("/v1/responses", "/v1/realtime"):
        response = tiny_server.http.get(path, headers=headers)
        assert response.status_code == 426 and "WebSocket" in response.json()["error"]["message"]


def test_javas_own_client(tiny_server, expected):
    source = Path(__file__).with_name("JavaClient.java")
    command = [
        installed("java"),
        "-XX:TieredStopAtLevel=1",
        source,
        f"{tiny_server.url}/v1/completions",
        BODY,
    ]
    replies = subprocess.check_output(command, timeout=120).splitlines()
    assert [json.loads(reply)["choices"] for reply in replies] == [expected] * 4


def test_curl_with_http2(tiny_server, expected):
    url = f"{tiny_server.url}/v1/completions"
    command = [installed("curl"), "-s", "--noproxy", "*", "--http2", "--data-binary", "@-", url]
    for body in (BODY, BODY.ljust(2 << 20)):
        assert json.loads(subprocess.check_output(command, input=body))["choices"] == expected


def test_untidy_paths_are_served_in_place(tiny_server, expected):
    for path in ("/v1//completions", "//v1/completions", "/v1/completions/", "/v1/v1/completions?a=b"):
        assert tiny_server.http.post(tiny_server.url + path, content=BODY).json()["choices"] == expected
    assert tiny_server.http.get("/v1/models/").json()["object"] == "list"
    assert tiny_server.http.get("/v1//models/owner/tiny").json()["id"] == "owner/tiny"
    assert "'/a//folder/'" in tiny_server.http.get("/v1/models//a//folder/").json()["error"]["message"]
    assert tiny_server.http.post("/v1/responses/", json={"input": "a", "max_output_tokens": 16}).is_success


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", "POST /v1/chat/completions"),
        ("/models", "GET /v1/models"),
        ("/v1", "POST /v1/chat/completions"),
        ("/v1chat/completions", "POST /v1/chat/completions"),
        ("/V1/chat/completion", "POST /v1/chat/completions"),
        ("/v1%20/chat/completions", "POST /v1/chat/completions"),
        ("/v1/chat/completions/chat/completions", "POST /v1/chat/completions"),
        ("/llm/v1/messages", "POST /v1/messages"),
        ("/v1/tokenize", "POST /tokenize"),
        ("/api/v2/models/ensemble/infer", "POST /v2/models/ensemble/infer"),
    ],
)
def test_a_wrong_base_url_is_told_the_route(tiny_server, path, meant):
    response = tiny_server.http.post(path, content=BODY)
    assert response.status_code == 404 and f"did you mean {meant}?" in response.text
    wait_until(lambda: response.json()["error"]["message"] in tiny_server.log())


def test_other_misses_get_no_guess(tiny_server):
    assert "did you mean" not in tiny_server.http.get("/nothing/like/it").text
    response = tiny_server.http.get("/v1/chat/completions")
    assert (
        response.status_code == 405 and "takes POST" in response.text and response.headers["allow"] == "POST"
    )


@pytest.fixture(scope="module")
def proxied(tiny_server, tmp_path_factory):
    with (
        nginx(tmp_path_factory.mktemp("nginx"), tiny_server.url) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        yield client


@pytest.mark.parametrize("prefix", ["/llm", "/plain", "/upgrading"])
def test_nginx_serves_under_a_prefix_without_redirects(proxied, expected, prefix):
    for path in ("/v1/completions", "/v1/completions/"):
        assert proxied.post(prefix + path, content=BODY).json()["choices"] == expected
    for path in ("/ui", "/ui/", "/ui/index.html", "/health/", "/v1/models/"):
        assert proxied.get(prefix + path).status_code == 200


def test_the_manuals_nginx_takes_a_large_body(proxied, expected):
    assert proxied.post("/llm/v1/completions", content=BODY.ljust(2 << 20)).json()["choices"] == expected


@pytest.mark.parametrize("prefix", ["/llm", "/plain"])
def test_nginx_does_not_buffer_a_stream(proxied, tiny_server, prefix):
    """With the worker stopped, the first event is too small to fill any buffer."""
    worker = tiny_server.worker()
    body = {"input": "a", "max_output_tokens": 16, "stream": True}
    worker.suspend()
    try:
        with proxied.stream("POST", f"{prefix}/v1/responses", json=body, timeout=8) as response:
            assert next(lines_of(response)) == "event: response.created"
    finally:
        worker.resume()
    wait_until(tiny_server.is_idle)
