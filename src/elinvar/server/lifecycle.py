"""Starts the engines, then serves them until a signal comes."""

import asyncio
import contextlib
import gc
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import TypeAlias

import uvloop

from elinvar.frontend.client import EngineClient
from elinvar.request.options import EngineOptions
from elinvar.server.limits import Limits
from elinvar.server.options import ServerOptions
from elinvar.server.ports import Ports
from elinvar.server.server import Server
from elinvar.server.signals import handle_signals
from elinvar.server.warm_up import warm_up

_log = logging.getLogger(__name__)

# How long the event loop waits for the GIL while a thread writes a large reply.
_SWITCH_SECONDS = 0.001

OnReady: TypeAlias = Callable[[Server, str, str | None], None]
"""A callback that takes the server, its URL and its gRPC address."""
_Listening: TypeAlias = Callable[[Server, Ports], contextlib.AbstractAsyncContextManager[None]]


def serve(
    models: Mapping[str, tuple[str, EngineOptions]], options: ServerOptions, limits: Limits, on_ready: OnReady
) -> None:
    """Serves the models by their names. It returns after SIGINT or SIGTERM, once open requests have ended."""
    # gRPC would otherwise hook the fork that starts a new worker, and log beside our own lines.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    sys.setswitchinterval(_SWITCH_SECONDS)
    if (
        options.allow_updates
        and not options.api_key
        and options.host not in ("127.0.0.1", "::1", "localhost")
    ):
        _log.warning(
            "Without --api-key, anyone who can reach this server may pause it and change its weights"
        )
    server = Server(models, options, limits, warm_up)
    with contextlib.closing(Ports(options)) as ports:
        uvloop.run(_run(server, ports, on_ready))


def _import_listening() -> _Listening:
    """Imports every protocol and its libraries."""
    from elinvar.server.listeners import listening

    return listening


async def _import_while_loading(engine: EngineClient) -> _Listening:
    """The import is slow. Any sooner, it would hold the GIL while the workers wait to be started."""
    await engine.launching.wait()
    return await asyncio.to_thread(_import_listening)


async def _run(server: Server, ports: Ports, on_ready: OnReady) -> None:
    starting = asyncio.gather(server.start(), _import_while_loading(server.first.engine))
    stop = asyncio.Event()

    def on_signal() -> None:
        """The first signal drains, and a second one ends the open requests at once."""
        if stop.is_set():
            server.close()
        starting.cancel()
        stop.set()

    handle_signals(on_signal)
    try:
        _, listening = await starting
        async with listening(server, ports):
            gc.freeze()
            on_ready(server, ports.url, ports.grpc_address)
            await stop.wait()
    except asyncio.CancelledError:
        if not stop.is_set():
            raise
    finally:
        server.close()
