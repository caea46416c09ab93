"""The HTTP, gRPC and metrics servers, and how they drain."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import grpc
import prometheus_client
import uvicorn
from starlette.types import ASGIApp

from elinvar.errors import SetupError
from elinvar.server.app import create_app
from elinvar.server.options import ServerOptions
from elinvar.server.ports import Ports, address
from elinvar.server.protocols.jetstream.grpc import jetstream_handler
from elinvar.server.protocols.triton.grpc import triton_handler
from elinvar.server.protocols.triton.inference import LiveRequests
from elinvar.server.refusals import with_calls
from elinvar.server.service import Service

_BACKLOG = 4096
# Once draining is over, how long clients get to read their last events.
_FLUSH_SECONDS = 2


@asynccontextmanager
async def listening(service: Service, ports: Ports) -> AsyncIterator[None]:
    """Serves HTTP and gRPC. Leaving drains: new requests are refused, and open ones get a deadline."""
    options = service.options
    triton_requests = LiveRequests()
    http = _HttpServer(_http_config(with_calls(service, create_app(service, triton_requests)), options))
    rpc = grpc.aio.server(
        handlers=[triton_handler(service, triton_requests), jetstream_handler(service)],
        options=[
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", min(service.limits.max_body_bytes, 2**31 - 1)),
        ],
    )
    _open_ports(service, ports, rpc)
    await rpc.start()
    serving = asyncio.create_task(http.serve([ports.http]))
    try:
        yield
        service.draining = True
        deadline = asyncio.get_running_loop().call_later(options.drain_seconds, service.engine.close)
        while service.engine.is_open and (service.is_answering or http.has_unsent_bytes):
            await asyncio.sleep(0.05)
        deadline.cancel()
    finally:
        http.stopping.set()
        await asyncio.gather(serving, rpc.stop(_FLUSH_SECONDS))


class _HttpServer(uvicorn.Server):
    """A uvicorn server that leaves signals to its caller, and sleeps where uvicorn would poll."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    @property
    def has_unsent_bytes(self) -> bool:
        return any(each.transport.get_write_buffer_size() for each in self.server_state.connections)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.stopping.wait()


def _http_config(app: ASGIApp, options: ServerOptions) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        # Longer than clients keep idle connections, so none is closed as a request is sent on it.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
    )
    try:
        config.load()
    except OSError as error:
        raise SetupError(
            f"--ssl-certfile and --ssl-keyfile are not a PEM certificate and its key: {error}"
        ) from error
    return config


def _open_ports(service: Service, ports: Ports, rpc: grpc.aio.Server) -> None:
    options = service.options
    with _naming_port(ports, options.port, "--port"):
        ports.http.listen(_BACKLOG)
    if options.metrics_port is not None:
        with _naming_port(ports, options.metrics_port, "--metrics-port"):
            prometheus_client.start_http_server(options.metrics_port, options.host, service.monitor.registry)
    if ports.grpc:
        with _naming_port(ports, ports.grpc_port, "--grpc-port"):
            ports.grpc.close()  # gRPC binds for itself.
            grpc_address = address(options.host, ports.grpc_port)
            if options.ssl_certfile and options.ssl_keyfile:
                pair = (options.ssl_keyfile.read_bytes(), options.ssl_certfile.read_bytes())
                rpc.add_secure_port(grpc_address, grpc.ssl_server_credentials([pair]))
            else:
                rpc.add_insecure_port(grpc_address)


@contextmanager
def _naming_port(ports: Ports, port: int, flag: str) -> Iterator[None]:
    """Turns a failure to listen into an error that names the port and its flag."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise ports.refusal(port, flag, error) from error
