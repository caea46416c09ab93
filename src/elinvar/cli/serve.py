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
    from elinvar.server.service import Service


def serve(
    model: str = DEFAULT_MODEL,
    *more_models: Annotated[str, Parameter(show=False)],
    settings: Annotated[list[str] | None, Parameter(name="--set", json_list=False)] = None,
    options: Annotated[ServerOptions | None, Parameter(name="*", group="Server")] = None,
    engine: EngineFlags = None,
    limits: Annotated[Limits | None, Parameter(name="*", group="Limits")] = None,
) -> None:
    """Serve models over HTTP.

    Args:
        model: A Hugging Face id, a folder or a GGUF file, or a LoRA adapter. NAME=MODEL gives it a name.
            More models may follow, and an engine's flag then goes to each that it fits.
        settings: An engine's flag for one model, as NAME.FLAG=VALUE; may be repeated.
    """
    from elinvar.cli.model_flags import with_options
    from elinvar.cli.served_models import named_models
    from elinvar.server import lifecycle
    from elinvar.server.logs import server_logging

    options = options or ServerOptions()
    sources = named_models([model, *more_models], options.served_model_name)
    with server_logging(options.log_format == "json"):
        models = with_options(sources, engine or EngineOptions(), settings or ())
        lifecycle.serve(models, options, limits or Limits(), _announce)


def _announce(server: "Server", url: str, grpc_address: str | None) -> None:
    """Prints where the server listens, and a first request to try for each model."""
    address = f"{url}, and gRPC at {grpc_address}" if grpc_address else url
    services = server.services.values()
    if server.has_several:
        lines = [f"Serving {len(services)} models at {address}"]
        for service in services:
            lines.append(f"{service.name} ({service.task}: {service.model.info.description})")
            lines.append(f"  Try: {_curl(service, url, {'model': service.name})}")
    else:
        service = server.first
        lines = [f"Serving {service.name} at {address} ({service.model.info.description})"]
        lines.append(f"Try: {_curl(service, url, {})}")
    if adapters := [each.adapter for each in server.listed if each.adapter]:
        lines.append(f"Adapters, to name as the model: {', '.join(adapters)}")
    if any(service.task == "generate" for service in services):
        lines.append(f"Or open {url}/ui")
    print("\n".join(lines), flush=True)


def _curl(service: "Service", url: str, naming: dict[str, object]) -> str:
    path, fields = _first_request(service)
    key = ' -H "Authorization: Bearer $ELINVAR_API_KEY"' if service.options.api_key else ""
    body = shlex.quote(json.dumps(naming | fields))
    return f"curl {url}/v1/{path}{key} -H 'Content-Type: application/json' -d {body}"


def _first_request(service: "Service") -> tuple[str, dict[str, object]]:
    if service.task == "embed":
        return "embeddings", {"input": "Hello!"}
    if service.task == "rerank":
        return "rerank", {"query": "What do owls eat?", "documents": ["Owls hunt mice.", "Ships float."]}
    if service.model.input_processor.templates:
        return "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    return "completions", {"prompt": "Once upon a time"}
