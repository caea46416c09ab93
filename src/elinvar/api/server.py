"""Runs the engine and the HTTP server, from binding the port to shutting down."""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass

import uvicorn
import uvloop

from elinvar.api.app import create_app
from elinvar.api.service import Limits, Service
from elinvar.engine.options import EngineOptions
from elinvar.engine.staged import StagedEngine
from elinvar.errors import SetupError

_BACKLOG = 4096


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on; 0.0.0.0 accepts other machines."""
    port: int = 8000
    """The HTTP port; 0 picks a free one."""
    served_model_name: str | None = None
    """The model's name in the API. By default, MODEL as it was given."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise SetupError(f"--port must be from 0 to 65535, not {self.port}")


def serve(
    model: str,
    options: ServerOptions,
    engine: EngineOptions,
    limits: Limits,
    on_ready: Callable[[Service, str], None],
) -> None:
    """Returns after SIGINT or SIGTERM. `on_ready` is given the service and its URL."""
    service = Service(StagedEngine(model, engine), options.served_model_name or model, limits)
    # Binding first reports a busy port before a long download. Connections are refused until `listen`.
    with _bind(options) as listener, contextlib.suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        uvloop.run(_run(service, options, listener, on_ready))


async def _run(
    service: Service,
    options: ServerOptions,
    listener: socket.socket,
    on_ready: Callable[[Service, str], None],
) -> None:
    await service.engine.start()
    try:
        config = uvicorn.Config(
            create_app(service),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            # Longer than clients keep idle connections, so none is closed as a request is sent on it.
            timeout_keep_alive=120,
        )
        config.load()
        try:
            listener.listen(_BACKLOG)
        except OSError as error:
            raise _cannot_listen(options, error) from error
        gc.freeze()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
        on_ready(service, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        await uvicorn.Server(config).serve([listener])
    finally:
        service.engine.close()


def _bind(options: ServerOptions) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(options, error) from error
    return listener


def _cannot_listen(options: ServerOptions, error: OSError) -> SetupError:
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return SetupError(
        f"cannot listen on {options.host}:{options.port}: {cause}; choose another --port or --host"
    )
