"""The server's settings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from elinvar.errors import RequestError, SetupError
from elinvar.request.options import flag
from elinvar.sampling.params import SamplingParams
from elinvar.server import typed_settings

_CLEANERS: dict[str, Callable[[Any], object]] = {
    "host": typed_settings.listening_host,
    "served_model_name": typed_settings.trimmed,
    "api_key": typed_settings.api_key,
    "allowed_origins": typed_settings.origins,
    "allowed_hosts": typed_settings.host_names,
}


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    host: str = "127.0.0.1"
    """The address to listen on; 0.0.0.0 accepts other machines."""
    port: int = 8000
    """The HTTP port; 0 picks a free one."""
    grpc_port: int | None = None
    """The gRPC port. By default, the HTTP port plus one."""
    metrics_port: int | None = None
    """A further port, which serves only /metrics, and asks for no key."""
    served_model_name: str | None = None
    """The model's name in the API. By default, MODEL as it was given."""
    api_key: str | None = None
    """Ask for this key on every route but the health checks."""
    ssl_certfile: Path | None = None
    """A PEM certificate chain, for TLS on HTTP and gRPC."""
    ssl_keyfile: Path | None = None
    """The certificate's private key."""
    allowed_origins: list[str] | None = None
    """A web origin whose pages may call the server, or a pattern of them with *; may be repeated."""
    allowed_hosts: list[str] | None = None
    """A further name by which browsers may call the server without a key, or *; may be repeated."""
    allow_updates: Path | None = None
    """Turn on the routes that load adapters and new weights while serving, for paths inside this folder."""
    drain_seconds: float = 25.0
    """How long open requests may go on after SIGTERM."""
    keep_alive_seconds: float = 15.0
    """A stream that is silent this long gets a comment or an event, so that it is kept open."""
    client_timeout: float = 30.0
    """Seconds that a client may take to send a request's headers, or may pause within its body."""
    log_format: Literal["text", "json"] = "text"
    """The form of log lines."""
    log_prompts: bool = False
    """Put each request's prompt in its log line."""
    like_tgi: bool = False
    """As TGI does, accept any model name, and export the tgi_* metrics."""
    like_ollama: bool = False
    """Answer GET / in Ollama's words, which some of its clients check."""
    jetstream_temperature: float = 0.0
    """JetStream's requests carry no sampling settings, so these four flags give them."""
    jetstream_top_k: int = 0
    """0 keeps all tokens."""
    jetstream_top_p: float = 1.0
    """1 keeps all tokens."""
    jetstream_seed: int | None = None
    """By default, each request gets a random seed."""

    def __post_init__(self) -> None:
        for name in ("port", "grpc_port", "metrics_port"):
            if not 0 <= (getattr(self, name) or 0) <= 65535:
                raise SetupError(f"{flag(name)} must be from 0 to 65535, not {getattr(self, name)}")
        for name, clean in _CLEANERS.items():
            if (typed := getattr(self, name)) is not None:
                object.__setattr__(self, name, clean(typed))
        if self.allow_updates is not None:
            folder = Path(os.path.realpath(os.path.expanduser(self.allow_updates)))
            if not os.path.isdir(folder):
                raise SetupError(
                    f"--allow-updates must name a folder that exists, not {str(self.allow_updates)!r}"
                )
            object.__setattr__(self, "allow_updates", folder)
        if (self.ssl_certfile is None) != (self.ssl_keyfile is None):
            raise SetupError("--ssl-certfile and --ssl-keyfile must be given together")
        if not (0 <= self.drain_seconds < 1e6 and 0 < self.keep_alive_seconds < 1e6):
            raise SetupError("--drain-seconds must be at least 0, and --keep-alive-seconds above 0")
        if not 0 < self.client_timeout < 1e6:
            raise SetupError("--client-timeout must be above 0")
        try:
            self.jetstream_params()
        except RequestError as error:
            raise SetupError(f"{flag('jetstream_' + error.field)} {error.problem}") from None

    def jetstream_params(self) -> SamplingParams:
        return SamplingParams(
            temperature=self.jetstream_temperature,
            top_k=self.jetstream_top_k,
            top_p=self.jetstream_top_p,
            seed=self.jetstream_seed,
        )
