"""The table of routes, and the small ones: models and tokenizing."""

import asyncio
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.server.bodies import ModelBody
from elinvar.server.errors import ApiError
from elinvar.server.http import Json, json_response, read_body
from elinvar.server.protocols.openai.bodies import DetokenizeBody, TokenizeBody
from elinvar.server.protocols.openai.chat import chat
from elinvar.server.protocols.openai.completions import complete
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.openai.responses import respond
from elinvar.server.routing import Handler, routes
from elinvar.server.service import Service
from elinvar.text.detokenizer import decode

_REFUSED = {
    ("POST", "/v1/embeddings"): "embeddings",
    ("POST", "/v1/audio/{rest:path}"): "audio models",
    ("POST", "/v1/images/{rest:path}"): "image models",
    ("POST", "/v1/load_lora_adapter"): "LoRA adapters",
    **{(method, "/v1/responses/{rest:path}"): "stored responses" for method in ("GET", "DELETE")},
}


def openai_routes(service: Service) -> list[Route]:
    table: list[tuple[str, str, Handler]] = [
        ("POST", "/v1/completions", complete),
        ("POST", "/v1/chat/completions", chat),
        ("POST", "/v1/responses", respond),
        *((method, path, partial(_refuse, feature)) for (method, path), feature in _REFUSED.items()),
        ("GET", "/v1/models", _list_models),
        ("GET", "/v1/models/{model:path}", _get_model),
        ("POST", "/detokenize", _detokenize),
    ]
    return routes(service, table, render_error)


async def _refuse(feature: str, service: Service, http: Request) -> Response:
    raise ApiError(400, f"{feature} are not supported")


async def _list_models(service: Service, http: Request) -> Response:
    return json_response({"object": "list", "data": [_model_card(service)]})


async def _get_model(service: Service, http: Request) -> Response:
    ModelBody(model=http.path_params["model"]).check_model(service)
    return json_response(_model_card(service))


def _model_card(service: Service) -> Json:
    info = service.info
    card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "elinvar"}
    return card | {"max_model_len": info.max_model_len, "system_fingerprint": info.fingerprint}


async def tokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, TokenizeBody)
    body.check_model(service)
    return json_response(await asyncio.to_thread(_tokens_of, service, body))


def _tokens_of(service: Service, body: TokenizeBody) -> Json:
    tokenizer = service.tokenizer
    if body.messages is not None:
        ids = service.input_processor.encode_chat(body.to_chat(body.messages))
    elif body.prompt is None:
        raise RequestError("prompt", "is required, unless messages are given")
    elif body.prompt:
        ids = service.input_processor.encode(body.prompt, "prompt", body.add_special_tokens is not False)
    else:
        ids = []
    pieces = [tokenizer.piece(token) for token in ids] if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": service.info.max_model_len,
        "tokens": ids,
        "token_strs": pieces,
    }


async def _detokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, DetokenizeBody)
    body.check_model(service)
    return json_response({"prompt": await asyncio.to_thread(_text_of, service, body)})


def _text_of(service: Service, body: DetokenizeBody) -> str:
    return decode(service.tokenizer, checks.token_ids("tokens", body.tokens, service.info.vocab_size))
