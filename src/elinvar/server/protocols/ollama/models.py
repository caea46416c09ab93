"""The routes that describe the models, and those that would manage a store of them."""

import hashlib
import os

from starlette.requests import Request
from starlette.responses import Response

from elinvar.server.errors import ApiError
from elinvar.server.http import json_response, prepare
from elinvar.server.protocols.ollama.capabilities import capabilities
from elinvar.server.protocols.ollama.reading import read_name
from elinvar.server.protocols.ollama.replies import JSON_LINES, json_line, timestamp
from elinvar.server.serializing import Json
from elinvar.server.server import Server
from elinvar.server.service import Service

# A model leaves memory when another needs the room, and never at a time. Ollama says so with a far date.
_NEVER = "2999-01-01T00:00:00Z"
_SCALES = (("B", 10**9), ("M", 10**6), ("K", 10**3))
_NO_STORE = "this server is Elinvar, which has no model store"
_HOW_TO_SERVE = "`elinvar serve NAME=MODEL ...`, where MODEL is a Hugging Face id, a folder or a GGUF file"
INSTEAD = {
    "push": "to share a model, upload its folder or GGUF file to Hugging Face",
    "create": f"start it as {_HOW_TO_SERVE}. Send a system prompt and options with each request; "
    "--chat-template replaces a template, and `elinvar convert` quantizes",
    "copy": f"to give a model another name, start it as {_HOW_TO_SERVE}",
    "delete": "start it without that model. `hf cache rm` removes downloaded files",
    "blobs": f"it reads a model's files where they are: start it as {_HOW_TO_SERVE}",
}
"""By route: what to do here."""


async def tags(server: Server, http: Request) -> Response:
    cards = [
        _card(each) | {"modified_at": timestamp(each.started), "capabilities": capabilities(each.model)}
        for each in server.listed
    ]
    return json_response({"models": cards})


async def running(server: Server, http: Request) -> Response:
    loaded = [each for each in server.services.values() if each.engine.state == "loaded"]
    return json_response({"models": [_card(each) | _in_memory(each) for each in loaded]})


async def show(server: Server, http: Request) -> Response:
    name, _ = await prepare(server.first, http, read_name)
    service = server.find(name)
    info = service.model.info
    model_info = {
        "general.architecture": info.architecture,
        "general.basename": service.model.name,
        "general.parameter_count": info.parameters,
        f"{info.architecture}.context_length": info.max_model_len,
        f"{info.architecture}.embedding_length": _embedding_length(service),
        f"{info.architecture}.vocab_size": info.vocab_size,
        "elinvar.fingerprint": service.fingerprint,
    }
    return json_response(
        {
            "modelfile": "",
            "parameters": f"num_ctx {info.max_model_len}",
            "template": service.model.input_processor.templates.default_source or "",
            "details": _details(service),
            "model_info": model_info,
            "capabilities": capabilities(service.model),
            "modified_at": timestamp(service.started),
        }
    )


async def pull(server: Server, http: Request) -> Response:
    """Applications pull a model before they use it, so this succeeds for one that is served."""
    name, is_streamed = await prepare(server.first, http, read_name)
    if not name:
        raise ApiError(400, "model is required")
    try:
        server.find(name)
    except ApiError as error:
        raise ApiError(
            404, f"{error}. Nothing is pulled, since {_NO_STORE}; start it as {_HOW_TO_SERVE}"
        ) from None
    success = {"status": "success"}
    if is_streamed:
        return Response(b"".join(json_line(success)), media_type=JSON_LINES)
    return json_response(success)


async def refuse(route: str, server: Server, http: Request) -> Response:
    # A client asks whether a blob is there before it sends it, and the answer to that has no body.
    raise ApiError(404 if http.method == "HEAD" else 400, f"{_NO_STORE}; {INSTEAD[route]}")


def _card(service: Service) -> Json:
    # Clients add this tag to a name that has none, and then look for it in the list.
    name = service.model.name
    name = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    return {
        "name": name,
        "model": name,
        "size": service.model.info.weight_bytes,
        "digest": hashlib.sha256(service.fingerprint.encode()).hexdigest(),
        "details": _details(service),
    }


def _in_memory(service: Service) -> Json:
    return {
        "size": service.engine.memory_bytes,
        "size_vram": service.engine.memory_bytes if service.engine.options.device == "cuda" else 0,
        "expires_at": _NEVER,
        "context_length": service.model.info.max_model_len,
    }


def _details(service: Service) -> Json:
    info = service.model.info
    return {
        "parent_model": "",
        "format": "gguf" if _is_gguf(service.engine.model) else "safetensors",
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": _rounded(info.parameters),
        "quantization_level": info.weights.upper(),
        "context_length": info.max_model_len,
        "embedding_length": _embedding_length(service),
    }


def _is_gguf(model: str) -> bool:
    return os.path.isfile(model) or (not os.path.isdir(model) and "gguf" in model.lower())


def _embedding_length(service: Service) -> int:
    """For an embedder, that of its vectors, by which clients size their indexes."""
    info = service.model.info
    return info.pooling.dimensions if info.pooling and info.task == "embed" else info.hidden_size


def _rounded(count: int) -> str:
    """Such as 134.5M."""
    return next((f"{count / scale:.1f}{letter}" for letter, scale in _SCALES if count >= scale), str(count))
