"""The Orchestrator service."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from elinvar.server.picking import pick_by_name
from elinvar.server.protocols.jetstream.reading import read_adapter_id, read_decode
from elinvar.server.rpc import Context, model_in, service_handler
from elinvar.server.serializing import Json
from elinvar.server.server import Server


def jetstream_handler(server: Server) -> grpc.GenericRpcHandler:
    async def health_check(message: Any, context: Context) -> Json:
        if not (server.has_several and (name := model_in(context))):
            return {"is_live": server.healthy}
        server.authorize(context.invocation_metadata() or ())
        return {"is_live": server.find(name).healthy}

    async def decode(data: bytes, context: Context) -> AsyncGenerator[Json, None]:
        adapter = await server.first.inspect(read_adapter_id, data) if server.has_adapters else None
        service = pick_by_name(server, adapter or None, model_in(context), "generate")
        request, with_text = await service.prepare(read_decode, data)
        with service.submit([request], "jetstream", uuid.uuid4().hex, streamed=True) as generation:
            async for arrived in generation.pages():
                # Samples are told apart by position, and each has at most one token in a message.
                samples: dict[int, Json] = {}
                for _, event in arrived:
                    if event.index in samples:
                        yield _reply(samples, request.params.n)
                        samples = {}
                    samples[event.index] = {
                        "text": event.text if with_text else "",
                        "token_ids": [event.token_id],
                    }
                yield _reply(samples, request.params.n)
        # The messages have no fields for the seed and the finish reasons.
        reasons = ",".join(str(sample.finish_reason) for sample in generation.answers[0].samples)
        context.set_trailing_metadata(
            (("elinvar-seed", str(request.seed)), ("elinvar-finish-reasons", reasons))
        )

    methods: dict[str, Any] = {"Decode": decode, "HealthCheck": health_check}
    return service_handler(
        server, "jetstream_proto.Orchestrator", methods, public={"HealthCheck"}, raw={"Decode"}
    )


def _reply(samples: dict[int, Json], count: int) -> Json:
    return {"stream_content": {"samples": [samples.get(index, {}) for index in range(count)]}}
