"""The HTTP, gRPC and metrics servers, and how they drain."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import grpc
import prometheus_client
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from elinvar.errors import SetupError
from elinvar.server.app import create_app
from elinvar.server.browsers import check_host
from elinvar.server.connections.accepting import KEEP_ALIVE_SECONDS, Connections, Listener, Phase
from elinvar.server.connections.grpc import DESCRIPTORS, Relay, RpcConnection
from elinvar.server.connections.http import HttpConnection
from elinvar.server.errors import ApiError
from elinvar.server.ports import Ports
from elinvar.server.protocols.jetstream.grpc import jetstream_handler
from elinvar.server.protocols.triton.grpc import triton_handler
from elinvar.server.protocols.triton.inference import LiveRequests
from elinvar.server.refusals import record_refusal, with_calls
from elinvar.server.rpc import UnknownMethods
from elinvar.server.server import Server

# Once draining is over, how long clients get to read their last events.
_FLUSH_SECONDS = 2
# Beyond a full queue there is room for this many connections or calls, which are idle or being refused.
_SPARE_REQUESTS = 1024
# gRPC's connections leave the rest of the room to HTTP's, and so to the probes.
_GRPC_SHARE = 0.75
# A channel that has had no call for this long is asked to leave, and connects again when it needs to.
_IDLE_CHANNEL_SECONDS = 600


@asynccontextmanager
async def listening(server: Server, ports: Ports) -> AsyncIterator[None]:
    """Serves HTTP and gRPC. Leaving drains: new requests are refused, and open ones get a deadline."""
    options = server.options
    max_requests = server.capacity + _SPARE_REQUESTS
    connections = Connections(int(max_requests * DESCRIPTORS / _GRPC_SHARE), options.client_timeout)
    http = ServerState()
    relay = Relay(server)
    triton_requests = LiveRequests()

    config = _http_config(server, create_app(server, triton_requests), with_tls=True)
    listeners = [("--port", Listener(ports.http, partial(HttpConnection, server, config, http), config.ssl))]
    if ports.metrics:
        config = _http_config(server, _metrics_app(server), with_tls=False)
        listener = Listener(ports.metrics, partial(HttpConnection, server, config, http))
        listeners.append(("--metrics-port", listener))
    if ports.grpc:
        make_protocol = partial(RpcConnection, relay)
        listener = Listener(ports.grpc, make_protocol, None, DESCRIPTORS, _GRPC_SHARE)
        listeners.append(("--grpc-port", listener))

    rpc = _rpc_server(server, triton_requests, relay, max_requests)
    await rpc.start()
    try:
        for flag, listener in listeners:
            try:
                connections.listen(listener)
            except OSError as error:
                raise ports.refusal(listener.socket.getsockname()[1], flag, error) from error
        yield
        server.admission.draining = True
        server.resume()
        deadline = asyncio.get_running_loop().call_later(options.drain_seconds, server.close)
        while server.is_open and (server.is_answering or _has_unsent_bytes(connections)):
            await asyncio.sleep(0.05)
        deadline.cancel()
    finally:
        await _stop(connections, http, rpc)


def _has_unsent_bytes(connections: Connections) -> bool:
    return any(each.transport and each.transport.get_write_buffer_size() for each in connections)


async def _stop(connections: Connections, http: ServerState, rpc: grpc.aio.Server) -> None:
    """Closes every connection. Those with a reply under way get a moment to finish it."""
    deadline = time.monotonic() + _FLUSH_SECONDS
    connections.stop_listening()
    for protocol in list(http.connections):
        protocol.shutdown()
    for connection in list(connections.by_phase[Phase.HEAD]):
        connection.abort()
    await rpc.stop(_FLUSH_SECONDS)
    while connections.descriptors and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    for connection in connections:
        connection.abort()
    # Their handlers see that the clients have gone, and end by themselves.
    if http.tasks:
        await asyncio.wait(http.tasks, timeout=_FLUSH_SECONDS)


def _http_config(server: Server, app: ASGIApp, with_tls: bool) -> uvicorn.Config:
    options = server.options
    config = uvicorn.Config(
        with_calls(server.metrics, app),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ssl_certfile=options.ssl_certfile if with_tls else None,
        ssl_keyfile=options.ssl_keyfile if with_tls else None,
    )
    try:
        config.load()
    except OSError as error:
        raise SetupError(
            f"--ssl-certfile and --ssl-keyfile are not a PEM certificate and its key: {error}"
        ) from error
    return config


def _metrics_app(server: Server) -> ASGIApp:
    """Gives the metrics at any path, without a key."""
    metrics = prometheus_client.make_asgi_app(server.metrics.registry)

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_host(server.options, Headers(scope=scope))
        except ApiError as error:
            record_refusal(server.metrics, error)
            await PlainTextResponse(error.message, error.status)(scope, receive, send)
        else:
            await metrics(scope, receive, send)

    return serve


def _rpc_server(
    server: Server, triton_requests: LiveRequests, relay: Relay, max_calls: int
) -> grpc.aio.Server:
    """The gRPC server, which listens on the relay's private socket."""
    options = server.options
    rpc = grpc.aio.server(
        handlers=[
            triton_handler(server, triton_requests),
            jetstream_handler(server),
            UnknownMethods(server),
        ],
        options=[
            ("grpc.max_receive_message_length", min(server.limits.max_body_bytes, 2**31 - 1)),
            # gRPC would decompress on the event loop, where no limit counts the result.
            ("grpc.per_message_decompression", 0),
            ("grpc.max_concurrent_streams", min(max_calls, 2**31 - 1)),
            ("grpc.max_connection_idle_ms", 1000 * _IDLE_CHANNEL_SECONDS),
            # Where the private socket is a port, no other server may share it.
            ("grpc.so_reuseport", 0),
        ],
    )
    if options.ssl_certfile and options.ssl_keyfile:
        pair = (options.ssl_keyfile.read_bytes(), options.ssl_certfile.read_bytes())
        relay.port = rpc.add_secure_port(relay.address, grpc.ssl_server_credentials([pair]))
    else:
        relay.port = rpc.add_insecure_port(relay.address)
    return rpc
