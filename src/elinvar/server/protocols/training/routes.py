"""The table of routes, and their handlers. All are off without --allow-updates."""

import asyncio
from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from elinvar.errors import RequestError, SetupError, UnavailableError
from elinvar.frontend.pauser import check_mode
from elinvar.request.options import adapter_name
from elinvar.server.errors import ApiError
from elinvar.server.http import inspect, json_response
from elinvar.server.picking import MODEL_KEY
from elinvar.server.protocols.openai.replies import render_error
from elinvar.server.protocols.training.reading import (
    LoadAdapterBody,
    UnloadAdapterBody,
    UpdateWeightsBody,
    read_body,
)
from elinvar.server.protocols.training.server_info import server_info
from elinvar.server.routing import ServerHandler, server_routes
from elinvar.server.server import Server
from elinvar.server.service import Service

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


def training_routes(server: Server) -> list[Route]:
    of_vllm: list[tuple[str, str, ServerHandler]] = [
        ("POST", "/v1/load_lora_adapter", _load_adapter),
        ("POST", "/v1/unload_lora_adapter", _unload_adapter),
        ("POST", "/pause", _pause),
        ("POST", "/resume", _resume),
        ("GET", "/is_paused", _is_paused),
        ("POST", "/reset_prefix_cache", _reset_prefix_cache),
        ("GET", "/server_info", _server_info),
        ("GET", "/get_world_size", _world_size),
    ]
    of_sglang: list[tuple[str, str, ServerHandler]] = [("POST", "/update_weights_from_disk", _update_weights)]
    return [
        route
        for table, render in ((of_vllm, render_error), (of_sglang, _render_sglang_error))
        for route in server_routes(
            server, [(method, path, partial(_if_allowed, handler)) for method, path, handler in table], render
        )
    ]


async def _if_allowed(handler: ServerHandler, server: Server, http: Request) -> Response:
    if server.options.allow_updates is None:
        raise ApiError(403, "updates while serving are off; start the server with --allow-updates FOLDER")
    try:
        return await handler(server, http)
    except SetupError as error:
        raise ApiError(400, str(error)) from None


def _render_sglang_error(error: ApiError) -> Response:
    return json_response({"success": False, "message": error.message}, error.status)


async def _load_adapter(server: Server, http: Request) -> Response:
    body = await inspect(server.first, http, read_body, LoadAdapterBody)
    service = _the_model(server, http, body.model)
    name = adapter_name(body.lora_name)
    async with server.update_lock:
        server.check_adapter_name(name, service)
        await service.updater.load_adapter(name, body.lora_path, None, body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


async def _unload_adapter(server: Server, http: Request) -> Response:
    body = await inspect(server.first, http, read_body, UnloadAdapterBody)
    name = adapter_name(body.lora_name)
    async with server.update_lock:
        if not (service := server.find_adapter(name)):
            raise ApiError(404, f"no adapter is loaded as {name!r}", "lora_name")
        await service.updater.unload_adapter(service.model.name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


async def _update_weights(server: Server, http: Request) -> Response:
    body = await inspect(server.first, http, read_body, UpdateWeightsBody)
    service = _the_model(server, http, body.model)
    if not service.engine.is_resident and any(_is_pinned(each) for each in server.services.values()):
        raise UnavailableError(
            "the model is not loaded, and a paused one holds the memory; resume that first"
        )
    await service.updater.update_weights(body.model_path)
    # Only now, since an update that fails changes nothing.
    if body.abort_all_requests:
        service.engine.cancel_all()
    reply = {"success": True, "message": "the weights were updated", "num_paused_requests": 0}
    return json_response(reply | {"system_fingerprint": service.fingerprint})


async def _pause(server: Server, http: Request) -> Response:
    """Unlike vLLM's, it cancels nothing by default, and leaves the cache, which no update can make stale."""
    if server.admission.draining:
        raise UnavailableError("the server is shutting down")
    default = "wait" if _switch(http, "wait_for_inflight_requests") else "keep"
    mode = check_mode(http.query_params.get("mode", default))
    clears_cache = _switch(http, "clear_cache")
    services = _generators(server, http)
    await asyncio.gather(*(service.pauser.pause(mode) for service in services))
    for service in services if clears_cache else ():
        await service.updater.reset_prefix_cache()
    return json_response({"status": "paused"})


async def _resume(server: Server, http: Request) -> Response:
    for service in _generators(server, http):
        service.pauser.resume()
    return json_response({"status": "resumed"})


async def _is_paused(server: Server, http: Request) -> Response:
    return json_response({"is_paused": any(each.pauser.is_paused for each in _generators(server, http))})


async def _reset_prefix_cache(server: Server, http: Request) -> Response:
    for service in _generators(server, http):
        await service.updater.reset_prefix_cache()
    return json_response({"success": True})


async def _server_info(server: Server, http: Request) -> Response:
    return json_response(server_info(server.find(http.query_params.get(MODEL_KEY), "generate")))


async def _world_size(server: Server, http: Request) -> Response:
    options = server.find(http.query_params.get(MODEL_KEY), "generate").engine.options
    return json_response({"world_size": options.shards * options.replicas})


def _generators(server: Server, http: Request, name: str | None = None) -> list[Service]:
    """The model that is named, or else all that generate."""
    if name := name or http.query_params.get(MODEL_KEY):
        return [server.services[server.names.find(name, "generate")]]
    return [each for each in server.services.values() if each.task == "generate"]


def _the_model(server: Server, http: Request, name: str | None) -> Service:
    services = _generators(server, http, name)
    if len(services) > 1:
        raise RequestError("model", "is required, since several text generators are served")
    return services[0] if services else server.find(None, "generate")


def _is_pinned(service: Service) -> bool:
    return service.pauser.is_paused and service.engine.is_busy


def _switch(http: Request, name: str) -> bool:
    if (value := _SWITCHES.get(http.query_params.get(name, "false").lower())) is None:
        raise RequestError(name, "must be true or false")
    return value
