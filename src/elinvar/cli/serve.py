"""elinvar serve"""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from elinvar.cli.flags import EngineFlags
from elinvar.request.options import DEFAULT_MODEL, EngineOptions
from elinvar.server.limits import Limits
from elinvar.server.options import ServerOptions

if TYPE_CHECKING:
    from elinvar.server.server import Server


def serve(
    model: str = DEFAULT_MODEL,
    *,
    options: Annotated[ServerOptions | None, Parameter(name="*", group="Server")] = None,
    engine: EngineFlags = None,
    limits: Annotated[Limits | None, Parameter(name="*", group="Limits")] = None,
) -> None:
    """Serve a model over HTTP.

    Args:
        model: A Hugging Face id, a folder or a GGUF file.
    """
    from elinvar.server import lifecycle

    options = options or ServerOptions()
    models = {options.served_model_name or model: (model, engine or EngineOptions())}
    lifecycle.serve(models, options, limits or Limits(), _announce)


def _announce(server: "Server", url: str, grpc_address: str | None) -> None:
    """Prints where the server listens, and a first request to try."""
    service = server.first
    if service.model.input_processor.templates:
        path = "chat/completions"
        body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}]})
    else:
        path = "completions"
        body = json.dumps({"prompt": "Once upon a time"})
    also = f", and gRPC at {grpc_address}" if grpc_address else ""
    key = ' -H "Authorization: Bearer $ELINVAR_API_KEY"' if service.options.api_key else ""
    print(f"Serving {service.model.name} at {url}{also} ({service.model.info.description})")
    print(f"Try: curl {url}/v1/{path}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}")
    print(f"Or open {url}/ui", flush=True)
