"""The table of routes, and the small ones: models and tokenizing."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.api.http import Json, json_response, read_body, routes
from elinvar.api.openai.bodies import DetokenizeBody, ModelBody, TokenizeBody
from elinvar.api.openai.chat import chat
from elinvar.api.openai.completions import complete
from elinvar.api.openai.replies import render_error
from elinvar.api.service import Service
from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.text.detokenizer import decode


def openai_routes(service: Service) -> list[Route]:
    table = [
        ("POST", "/v1/completions", complete),
        ("POST", "/v1/chat/completions", chat),
        ("GET", "/v1/models", _list_models),
        ("GET", "/v1/models/{model:path}", _get_model),
        ("POST", "/detokenize", _detokenize),
    ]
    return routes(service, table, render_error)


async def _list_models(service: Service, http: Request) -> Response:
    return json_response({"object": "list", "data": [_model_card(service)]})


async def _get_model(service: Service, http: Request) -> Response:
    ModelBody(model=http.path_params["model"]).check_model(service)
    return json_response(_model_card(service))


def _model_card(service: Service) -> Json:
    info = service.resolver.info
    card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "elinvar"}
    return card | {"max_model_len": info.max_model_len, "system_fingerprint": info.fingerprint}


async def tokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, TokenizeBody)
    body.check_model(service)
    return json_response(await asyncio.to_thread(_tokens_of, service, body))


def _tokens_of(service: Service, body: TokenizeBody) -> Json:
    tokenizer = service.resolver.tokenizer
    if body.messages is not None:
        ids = service.encode(body.render(service, body.messages), "messages", bool(body.add_special_tokens))
    elif body.prompt is not None:
        ids = (
            service.encode(body.prompt, "prompt", body.add_special_tokens is not False) if body.prompt else []
        )
    else:
        raise RequestError("prompt", "is required, unless messages are given")
    pieces = [tokenizer.piece(token) for token in ids] if body.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": service.resolver.info.max_model_len,
        "tokens": ids,
        "token_strs": pieces,
    }


async def _detokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, DetokenizeBody)
    body.check_model(service)
    resolver = service.resolver
    text = await asyncio.to_thread(
        lambda: decode(resolver.tokenizer, checks.token_ids("tokens", body.tokens, resolver.info.vocab_size))
    )
    return json_response({"prompt": text})
