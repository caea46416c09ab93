"""The Orchestrator service."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import Any

import grpc

from elinvar.errors import RequestError
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.server.errors import raise_if_failed, renamed_fields
from elinvar.server.http import Json
from elinvar.server.rpc import Context, service_handler
from elinvar.server.service import Service


def jetstream_handler(service: Service) -> grpc.GenericRpcHandler:
    async def health_check(message: Any, context: Context) -> Json:
        return {"is_live": service.healthy}

    async def decode(message: Any, context: Context) -> AsyncGenerator[Json, None]:
        request = await asyncio.to_thread(_to_request, service, message)
        with_text = message.HasField("text_content")
        with service.submit([request], "jetstream", uuid.uuid4().hex, streamed=True) as subscription:
            async for arrived in subscription:
                # Samples are told apart by position, and each has at most one token in a message.
                samples: dict[int, Json] = {}
                for _, event in arrived:
                    raise_if_failed(event)
                    if event.index in samples:
                        yield _reply(samples, request.params.n)
                        samples = {}
                    samples[event.index] = {
                        "text": event.text if with_text else "",
                        "token_ids": [event.token_id],
                    }
                yield _reply(samples, request.params.n)
        # The messages have no fields for the seed and the finish reasons.
        reasons = ",".join(str(sample.finish_reason) for sample in subscription.outputs[0].outputs)
        context.set_trailing_metadata(
            (("elinvar-seed", str(request.seed)), ("elinvar-finish-reasons", reasons))
        )

    methods: dict[str, Any] = {"Decode": decode, "HealthCheck": health_check}
    return service_handler(service, "jetstream_proto.Orchestrator", methods, public={"HealthCheck"})


def _reply(samples: dict[int, Json], count: int) -> Json:
    return {"stream_content": {"samples": [samples.get(index, {}) for index in range(count)]}}


def _to_request(service: Service, message: Any) -> Request:
    if message.lora_adapter_id:
        raise RequestError("lora_adapter_id", "is not supported")
    max_tokens = checks.integer("max_tokens", message.max_tokens, 1)
    settings = asdict(service.options.jetstream_params())
    settings |= {"n": message.num_samples or 1, "max_tokens": max_tokens}
    with renamed_fields({"n": "num_samples"}):
        params = service.input_processor.params(**settings)
    field = message.WhichOneof("content")
    prompt = _prompt(service, message, field)
    # An overlong prompt keeps its end, and leaves room for the answer.
    context = service.info.max_model_len
    keep_last = service.limits.max_input_tokens or context
    if min(len(prompt), keep_last) >= context:
        keep_last = context - min(max_tokens, context // 2)
    return service.input_processor.completion(prompt, params, field, keep_last=keep_last)


def _prompt(service: Service, message: Any, field: str | None) -> list[int]:
    """The prompt's ids. They get a BOS token where a text would, unless `has_bos` is set."""
    if field == "text_content":
        text = message.text_content.text
        return service.input_processor.encode(text, field, add_special_tokens=not message.has_bos)
    if field != "token_content":
        raise RequestError("text_content", "or token_content is required; clients before 0.2.2 send neither")
    ids = service.input_processor.encode(list(message.token_content.token_ids), field)
    bos_id = service.tokenizer.added_bos_id
    if ids and not message.has_bos and bos_id is not None and ids[0] != bos_id:
        return [bos_id, *ids]
    return ids
