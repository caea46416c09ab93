"""Every request, valid or mutated, ends in an answer or in a refusal that names its cause.

For a longer run, set REQUESTS_PER_ROUTE.
"""

import json
import os
import random
import re
from collections import Counter

import grpc
import pytest

from elinvar.server.protos import POOL, message_class
from tests.support import generated
from tests.support.server import lines_of, serving

pytestmark = pytest.mark.slow

COUNT = int(os.environ.get("REQUESTS_PER_ROUTE", 100))
# A cause begins with its field, or says what was not found or what failed.
CAUSE = re.compile(
    r".+? (is|are|was|were|has|must|needs?|names|cannot|can|asks|requires|applies|would)\b"
    r"|.*(the grammar failed: |the sampling settings forbid|Request for unknown model)",
    re.DOTALL,
)
STREAM_RESPONSE = message_class(POOL.FindMessageTypeByName("inference.StreamResponse"))


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(tiny_model, "--max-model-len", 1024, "--max-n", 4, "--threads", 1) as server:
        worker = server.worker()
        yield server
        assert worker.is_running() and server.metrics()["elinvar_worker_restarts_total"] == 0


def check_cause(message, request):
    assert CAUSE.match(message), (message, request)
    assert not re.search("unexpectedly|generation failed|crashed", message), (message, request)


def message_in(reply):
    response = reply.get("response")
    error = reply.get("error") or (response.get("error") if isinstance(response, dict) else None)
    return error["message"] if isinstance(error, dict) else error


@pytest.mark.parametrize("route", generated.HTTP_ROUTES)
def test_http(server, route):
    outcomes = Counter()
    for seed in range(COUNT):
        request = path, body = generated.http_request(random.Random(f"{route} {seed}"), route)
        response = server.http.post(path, content=body)
        assert response.status_code in (200, 400, 404, 422), (response.text, request)
        kind = response.headers["content-type"]
        replies = [response.json()] if kind == "application/json" else []
        if kind.startswith("text/event-stream"):
            replies = [json.loads(line[6:]) for line in lines_of(response) if line.startswith("data: {")]
        elif kind == "application/x-ndjson":
            replies = [json.loads(line) for line in lines_of(response)]
        messages = [text for reply in replies if isinstance(reply, dict) and (text := message_in(reply))]
        assert messages or response.status_code == 200, request
        for message in messages:
            check_cause(message, request)
        outcomes["refused" if messages else "answered"] += 1
    assert min(outcomes["answered"], outcomes["refused"]) >= COUNT // 10, outcomes


@pytest.mark.parametrize("method", generated.GRPC_METHODS)
def test_grpc(server, method):
    outcomes = Counter()
    with grpc.insecure_channel(server.grpc_address) as channel:
        for seed in range(COUNT):
            request = generated.grpc_request(random.Random(f"{method} {seed}"), method)
            try:
                replies = list(channel.unary_stream(method)(request, timeout=100))
                assert replies, request
                message = "Stream" in method and STREAM_RESPONSE.FromString(replies[-1]).error_message
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), (error.details(), request)
                message = error.details()
            if message:
                check_cause(message, request)
            outcomes["refused" if message else "answered"] += 1
    if method.endswith(("Infer", "Decode")):
        assert min(outcomes["answered"], outcomes["refused"]) >= COUNT // 10, outcomes
