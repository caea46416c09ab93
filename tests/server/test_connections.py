"""Connections that are silent, half-sent or never read come to an end, and harm nobody."""

import json
import queue
import re
import ssl
import struct
import time
from collections import Counter
from contextlib import ExitStack, suppress

import grpc
import httpx
import psutil
import pytest
import trustme
from jetstream.core.proto import jetstream_pb2, jetstream_pb2_grpc

from tests.support import tiny
from tests.support.connections import connect, open_request
from tests.support.server import COMMAND, serving, wait_until
from tests.support.triton import decode, streaming

pytestmark = pytest.mark.slow

DECODE = "/jetstream_proto.Orchestrator/Decode"
GET = b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def post_head(length):
    return b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length


def frame(kind, flags, stream, payload=b""):
    """One frame of HTTP/2."""
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def read_to_end(client):
    received = b""
    with suppress(ConnectionError):
        while data := client.recv(1 << 16):
            received += data
    return received


def metrics_port(server):
    """The listening port that the banner does not name."""
    sockets = psutil.Process(server.process.pid).net_connections()
    (port,) = {each.laddr.port for each in sockets if each.status == "LISTEN"} - {
        int(port) for port in re.findall(r":(\d+)", f"{server.url} {server.grpc_address}")
    }
    return f":{port}"


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_model(folder, max_position_embeddings=2**20, num_hidden_layers=1)
    with serving(folder, "--client-timeout", 1, "--metrics-port", 0, "--worker-timeout", 200) as server:
        yield server


def test_silent_and_half_sent_connections_are_closed_and_logged(impatient):
    beginnings = [
        (impatient.url, b"", b""),
        (impatient.url, b"GET /livez HTTP/1.1\r\nHo", b"HTTP/1.1 408"),
        (impatient.url, post_head(100) + b"{", b"HTTP/1.1 408"),
        (impatient.url, GET + b"GET /li", b"HTTP/1.1 200"),
        (impatient.url, post_head(1 << 30), b"HTTP/1.1 413"),
        (metrics_port(impatient), b"", b""),
        (metrics_port(impatient), b"GET /met", b"HTTP/1.1 408"),
        (impatient.grpc_address, b"", b""),
        (impatient.grpc_address, HTTP2_PREFACE[:5], b""),
        (impatient.grpc_address, HTTP2_PREFACE + frame(4, 0, 0), b""),
    ]
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(address)) for address, _, _ in beginnings]
        for client, (_, sent, _) in zip(clients, beginnings, strict=True):
            client.sendall(sent)
        for client, (_, _, reply) in zip(clients, beginnings, strict=True):
            assert read_to_end(client).startswith(reply)
    wait_until(lambda: "had not sent a request in time" in impatient.log())
    wait_until(lambda: "had not finished a body in time" in impatient.log())


@pytest.mark.parametrize("beginning", [b"GET /", post_head(10**6)], ids=["head", "body"])
def test_a_trickle_runs_out_of_time(impatient, beginning):
    with connect(impatient.url) as client, pytest.raises(ConnectionError):
        client.sendall(beginning)
        for _ in range(600):
            client.sendall(b"a")
            time.sleep(0.1)


@pytest.mark.parametrize(
    "beginning",
    [
        b"GET /",
        b"GET /livez HTTP/1.1\r\nCookie: ",
        b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nTrailer: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_endless_headers_are_refused(impatient, beginning):
    with connect(impatient.url) as client:
        client.sendall(beginning + b"a" * 70_000)
        assert read_to_end(client).startswith(b"HTTP/1.1 431")
    assert impatient.http.get("/livez", headers={"cookie": "a" * 60_000}).status_code == 200


def test_pipelined_requests_are_answered_and_a_flood_of_them_waits_in_the_kernel(impatient):
    with connect(impatient.url) as client:
        client.sendall(GET * 500 + b"GET /livez HTTP/1.0\r\n\r\n")
        assert read_to_end(client).count(b"HTTP/1.1 200") == 501

    def cancelled():
        return impatient.metrics().get('elinvar_finished_samples_total{reason="cancelled"}', 0)

    before = cancelled()
    with open_request(impatient, prompt="a", max_tokens=10**6, ignore_eos=True, stream=True) as client:
        client.settimeout(1)
        with pytest.raises(TimeoutError):
            client.sendall(GET * 10**6)
    wait_until(lambda: cancelled() == before + 1)


def test_clients_that_never_read_are_dropped(impatient):
    body = {"prompt": "a", "n": 8, "logprobs": 20, "max_tokens": 10**4, "ignore_eos": True, "stream": True}
    before = impatient.metrics().get('elinvar_finished_samples_total{reason="cancelled"}', 0)
    request = jetstream_pb2.DecodeRequest(text_content={"text": "a"}, max_tokens=10**6)
    with (
        open_request(impatient, **body),
        grpc.insecure_channel(
            impatient.grpc_address, [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 100)]
        ) as channel,
    ):
        replies = jetstream_pb2_grpc.OrchestratorStub(channel).Decode(request)
        wait_until(lambda: "has stopped reading" in impatient.log())
        wait_until(impatient.is_idle)
        replies.cancel()
    assert impatient.metrics()['elinvar_finished_samples_total{reason="cancelled"}'] >= before + 8


def test_real_clients_outlast_the_timeout(impatient):
    """A slow upload, a kept connection, an idle stream, an unused channel, and a long wait for an answer."""
    body = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(3000)
    worker = impatient.worker()
    with (
        connect(impatient.url) as kept,
        connect(impatient.url) as uploading,
        streaming(impatient) as stream,
        grpc.insecure_channel(impatient.grpc_address) as channel,
    ):
        grpc.channel_ready_future(channel).result(60)
        kept.sendall(GET)
        assert kept.recv(1000).startswith(b"HTTP/1.1 200")
        worker.suspend()
        try:
            waiting = open_request(impatient, prompt="a", max_tokens=1)
            uploading.sendall(post_head(len(body)))
            for start in range(0, len(body), 100):
                uploading.sendall(body[start : start + 100])
                time.sleep(0.1)
        finally:
            worker.resume()
        kept.sendall(GET)
        with waiting:
            assert [each.recv(12) for each in (kept, uploading, waiting)] == [b"HTTP/1.1 200"] * 3
        stream.send("a", text_input="a", max_tokens=1)
        assert "error" not in stream.until_final()[0]
        request = jetstream_pb2.DecodeRequest(text_content={"text": "a"}, max_tokens=1)
        assert list(jetstream_pb2_grpc.OrchestratorStub(channel).Decode(request))


def test_a_call_that_never_sends_its_message_ends(impatient):
    unsent = queue.SimpleQueue()
    with grpc.insecure_channel(impatient.grpc_address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.stream_stream(DECODE)(iter(unsent.get, None)))
    unsent.put(None)
    assert "--client-timeout" in caught.value.details()


def test_unfinished_messages_are_refused_once_they_are_too_large_together(tiny_server):
    """Each call announces 30 MB and sends 20, within the windows that the server grants."""
    fields = {":method": "POST", ":scheme": "http", ":path": DECODE, ":authority": "localhost"}
    fields |= {"te": "trailers", "content-type": "application/grpc"}
    headers = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in fields.items()
    )
    piece = bytes(1 << 14)
    with connect(tiny_server.grpc_address) as client, client.makefile("rb") as incoming:
        client.sendall(HTTP2_PREFACE + frame(4, 0, 0))
        granted = Counter({0: 65535, "initial": 65535})
        sent = Counter()

        def send(stream, data):
            """False once the server has ended a call."""
            while len(data) > min(granted[0] - sent[0], granted["initial"] + granted[stream] - sent[stream]):
                head = incoming.read(9)
                payload = incoming.read(int.from_bytes(head[:3]))
                if head[3] == 8:
                    granted[int.from_bytes(head[5:])] += int.from_bytes(payload)
                elif head[3] == 4 and not head[4]:
                    settings = dict(struct.iter_unpack("!HI", payload))
                    granted["initial"] = settings.get(4, granted["initial"])
                    client.sendall(frame(4, 1, 0))
                elif head[3] == 1:
                    return False
            client.sendall(frame(0, 0, stream, data))
            sent[0] += len(data)
            sent[stream] += len(data)
            return True

        for stream in range(1, 20, 2):
            client.sendall(frame(1, 4, stream, headers))
            pieces = [b"\0" + (30 << 20).to_bytes(4), *[piece] * 1280]
            if not all(send(stream, each) for each in pieces):
                break
        assert 90 << 20 < sent[0] < 130 << 20
    wait_until(lambda: "too many large messages" in tiny_server.log())
    assert decode(tiny_server, "a")


@pytest.mark.parametrize("limit", ["-Sn", "-n"], ids=["soft limit", "hard limit"])
def test_more_silent_connections_than_descriptors_harm_nobody(tiny_model, limit):
    command = ["bash", "-c", f'ulimit {limit} 1024 && exec "$@"', "bash", *COMMAND]
    with (
        serving(tiny_model, "--metrics-port", 0, "--client-timeout", 1000, command=command) as server,
        ExitStack() as stack,
    ):
        metrics = metrics_port(server)
        stream = stack.enter_context(streaming(server))
        stream.send("a", text_input="a", max_tokens=1)
        stream.until_final()
        for address in (server.url, server.grpc_address, metrics):
            for _ in range(1100):
                stack.enter_context(connect(address))
            with httpx.Client(trust_env=False, timeout=60) as fresh:
                assert fresh.get(f"{server.url}/livez").status_code == 200
                assert "elinvar_steps_total" in fresh.get(f"http://127.0.0.1{metrics}/metrics").text
            assert decode(server, "a")
        server.worker().kill()
        stream.send("b", text_input="a", max_tokens=1)
        assert "error" not in stream.until_final()[0]
        assert 1 <= server.log().count("connections") < 20


def test_a_tls_handshake_that_stalls_is_closed(tiny_model, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    flags = ["--ssl-certfile", tmp_path / "pem", "--ssl-keyfile", tmp_path / "pem", "--client-timeout", 1]
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    with serving(tiny_model, *flags) as server, ExitStack() as stack:
        clients = [stack.enter_context(connect(each)) for each in [server.url, server.grpc_address] * 2]
        for client in clients[2:]:
            client.sendall(b"\x16\x03\x01\x02\x00\x01")
        clients.append(trust.wrap_socket(connect(server.url), server_hostname="127.0.0.1"))
        stack.callback(clients[-1].close)
        assert [read_to_end(client) for client in clients] == [b""] * 5
        assert httpx.get(f"{server.url}/livez", verify=trust, trust_env=False).status_code == 200
