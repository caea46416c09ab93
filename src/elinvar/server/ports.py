"""Claims the ports before the model loads, so that a busy one is reported before a long download."""

import logging
import os
import socket

from elinvar.errors import SetupError
from elinvar.server.options import ServerOptions

_log = logging.getLogger(__name__)

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Ports:
    """The server's sockets. They are only bound, so connections are refused until it is ready."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.http = self._bind(options.port, "--port")
        self.grpc: socket.socket | None = None
        self.metrics: socket.socket | None = None
        self.grpc_port = 0
        next_port = (options.port + 1) % 65536 if options.port else 0
        try:
            self.grpc = self._bind(
                next_port if options.grpc_port is None else options.grpc_port, "--grpc-port"
            )
            self.grpc_port = self.grpc.getsockname()[1]
        except SetupError as error:
            if options.grpc_port is not None:
                self.close()
                raise
            _log.warning("Serving without gRPC: %s", error)
        self._port = self.http.getsockname()[1]
        if options.metrics_port is not None:
            try:
                self.metrics = self._bind(options.metrics_port, "--metrics-port")
            except SetupError:
                self.close()
                raise

    @property
    def url(self) -> str:
        scheme = "https" if self._options.ssl_certfile else "http"
        return f"{scheme}://{self._reachable_at(self._port)}"

    @property
    def grpc_address(self) -> str | None:
        return self._reachable_at(self.grpc_port) if self.grpc else None

    def close(self) -> None:
        for bound in (self.http, self.grpc, self.metrics):
            if bound:
                bound.close()

    def refusal(self, port: int, flag: str, error: OSError) -> SetupError:
        number = error.errno or 0
        cause = os.strerror(number) if number > 0 else str(error)
        return SetupError(
            f"cannot listen on {self._options.host}:{port}: {cause}; choose another {flag} or --host"
        )

    def _reachable_at(self, port: int) -> str:
        host = self._options.host
        return address(_LOOPBACK_FOR.get(host, host), port)

    def _bind(self, port: int, flag: str) -> socket.socket:
        bound = socket.socket(socket.AF_INET6 if ":" in self._options.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind((self._options.host, port))
        except OSError as error:
            bound.close()
            raise self.refusal(port, flag, error) from error
        return bound


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
