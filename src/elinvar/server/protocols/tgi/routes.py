"""The table of routes, and the small ones: health, information and tokenizing."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from elinvar.errors import ElinvarError
from elinvar.server.errors import ApiError, as_api_error
from elinvar.server.http import Json, json_response, read_body
from elinvar.server.protocols.openai.bodies import ChatBody
from elinvar.server.protocols.tgi.bodies import GenerateBody
from elinvar.server.protocols.tgi.generate import generate, generate_stream, render_error
from elinvar.server.routing import Handler, routes
from elinvar.server.service import Service
from elinvar.version import VERSION


def tgi_routes(service: Service) -> list[Route]:
    table = [
        ("POST", "/", generate_either),
        ("POST", "/generate", _generate),
        ("POST", "/generate_stream", _generate_stream),
        ("POST", "/chat_tokenize", _chat_tokenize),
        ("GET", "/info", _info),
    ]
    health = [("GET", "/", _health), ("GET", "/ping", _health)]
    return routes(service, table, render_error) + routes(service, health, render_error, public=True)


async def with_tgi_errors(handler: Handler, service: Service, http: Request) -> Response:
    """Runs a handler with TGI's errors, on a path that another protocol shares."""
    try:
        return await handler(service, http)
    except (ElinvarError, ApiError) as error:
        return render_error(as_api_error(error))


async def generate_either(service: Service, http: Request) -> Response:
    """The root route, which streams if the body says so."""
    body = await read_body(service, http, GenerateBody)
    if body.stream:
        return await generate_stream(service, body, full_text=True)
    return await generate(service, http, body, full_text=True, as_list=True)


async def _generate(service: Service, http: Request) -> Response:
    body = await read_body(service, http, GenerateBody)
    return await generate(service, http, body, full_text=False, as_list=False)


async def _generate_stream(service: Service, http: Request) -> Response:
    return await generate_stream(service, await read_body(service, http, GenerateBody), full_text=False)


async def tokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, GenerateBody)
    tokens = await asyncio.to_thread(_spans, service, body.inputs, add_special_tokens=True)
    keep_last = body.settings.keep_last()
    return json_response(tokens if keep_last is None else tokens[-keep_last:])


async def _chat_tokenize(service: Service, http: Request) -> Response:
    body = await read_body(service, http, ChatBody)
    text = await asyncio.to_thread(service.input_processor.render, body.to_chat(body.messages))
    tokens = await asyncio.to_thread(_spans, service, text, add_special_tokens=False)
    return json_response({"tokenize_response": tokens, "templated_text": text})


def _spans(service: Service, text: str, add_special_tokens: bool) -> list[Json]:
    service.limits.check("max_prompt_chars", "inputs", len(text))
    spans = service.tokenizer.encode_with_spans(text, add_special_tokens)
    return [
        {"id": token, "text": text[start:stop], "start": start, "stop": stop} for token, start, stop in spans
    ]


async def _health(service: Service, http: Request) -> Response:
    if not service.healthy:
        raise ApiError(503, "unhealthy")
    return Response()


async def _info(service: Service, http: Request) -> Response:
    info = service.info
    limits = service.limits
    return json_response(
        {
            "model_id": service.name,
            "model_sha": info.fingerprint,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": service.capacity,
            "max_best_of": limits.max_n,
            "max_stop_sequences": limits.max_stop_strings,
            "max_input_tokens": service.max_input_tokens,
            "max_input_length": service.max_input_tokens,
            "max_total_tokens": info.max_model_len,
            "max_client_batch_size": limits.max_prompts,
            "validation_workers": 1,
            "router": "elinvar",
            "version": VERSION,
            "sha": None,
            "docker_label": None,
        }
    )
