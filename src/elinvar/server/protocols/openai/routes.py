"""The table of routes, and the small ones: models and tokenizing."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.server.errors import ApiError
from elinvar.server.http import encoded_response, json_response, prepare
from elinvar.server.protocols.openai import reading
from elinvar.server.protocols.openai.chat import chat
from elinvar.server.protocols.openai.completions import complete
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.openai.responses.routes import responses_routes
from elinvar.server.routing import ServerHandler, routes, server_routes
from elinvar.server.serializing import Json
from elinvar.server.server import Server
from elinvar.server.service import Service

_REFUSED = {
    ("POST", "/v1/audio/{rest:path}"): "audio models",
    ("POST", "/v1/images/{rest:path}"): "image models",
    ("POST", "/v1/responses/compact"): "compactions",
    ("POST", "/v1/responses/{id}/cancel"): "background responses",
}


def openai_routes(server: Server) -> list[Route]:
    generating = [("POST", "/v1/completions", complete), ("POST", "/v1/chat/completions", chat)]
    tokenizing = [("POST", "/detokenize", _detokenize), ("GET", "/tokenizer_info", _tokenizer_info)]
    server_wide: list[tuple[str, str, ServerHandler]] = [
        *((method, path, partial(_refuse, feature)) for (method, path), feature in _REFUSED.items()),
        ("GET", "/v1/models", _list_models),
        ("GET", "/v1/models/{model:path}", _get_model),
    ]
    return [
        *routes(server, generating, render_error),
        *routes(server, tokenizing, render_error, task=None),
        *server_routes(server, server_wide, render_error),
        *responses_routes(server),
    ]


async def _refuse(feature: str, server: Server, http: Request) -> Response:
    raise ApiError(400, f"{feature} are not supported")


async def _list_models(server: Server, http: Request) -> Response:
    return json_response({"object": "list", "data": [_model_card(each) for each in server.listed]})


async def _get_model(server: Server, http: Request) -> Response:
    return json_response(_model_card(server.find(http.path_params["model"])))


def _model_card(service: Service) -> Json:
    info = service.model.info
    parent = {"parent": service.name} if service.adapter else {}
    return {
        "id": service.model.name,
        "object": "model",
        "created": service.started,
        "owned_by": "elinvar",
        "max_model_len": info.max_model_len,
        "system_fingerprint": service.fingerprint,
        "task": service.task,
        "state": service.engine.state,
        **parent,
    }


async def tokenize(service: Service, http: Request) -> Response:
    return await encoded_response(service, await prepare(service, http, reading.tokenize))


async def _detokenize(service: Service, http: Request) -> Response:
    return await encoded_response(service, await prepare(service, http, reading.detokenize))


async def _tokenizer_info(service: Service, http: Request) -> Response:
    """What a client without a tokenizer of its own needs to know, in the keys of tokenizer_config.json."""
    model = service.model
    info = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.info.max_model_len,
        "eos_token": model.tokenizer.piece(min(model.tokenizer.end_ids)) if model.tokenizer.end_ids else None,
        **model.tokenizer.special_tokens,
        "chat_template": model.input_processor.templates.default_source,
    }
    return json_response(info)
