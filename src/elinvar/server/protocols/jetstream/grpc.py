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
        request = await asyncio.to_thread(_resolve, service, message)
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
        # The protocol has no place for these.
        reasons = ",".join(str(sample.finish_reason) for sample in subscription.outputs[0].outputs)
        context.set_trailing_metadata(
            (("elinvar-seed", str(request.seed)), ("elinvar-finish-reasons", reasons))
        )

    methods: dict[str, Any] = {"Decode": decode, "HealthCheck": health_check}
    return service_handler(service, "jetstream_proto.Orchestrator", methods, public={"HealthCheck"})


def _reply(samples: dict[int, Json], count: int) -> Json:
    return {"stream_content": {"samples": [samples.get(index, {}) for index in range(count)]}}


def _resolve(service: Service, message: Any) -> Request:
    if message.lora_adapter_id:
        raise RequestError("lora_adapter_id", "is not supported")
    max_tokens = checks.integer("max_tokens", message.max_tokens, 1)
    with renamed_fields({"n": "num_samples"}):
        params = service.params(
            **asdict(service.options.jetstream_params())
            | {"n": message.num_samples or 1, "max_tokens": max_tokens}
        )
    field = message.WhichOneof("content")
    if field == "text_content":
        prompt = service.encode(message.text_content.text, field, add_special_tokens=not message.has_bos)
    elif field == "token_content":
        prompt = service.encode(list(message.token_content.token_ids), field)
        opening = service.input_processor.tokenizer.encode("")[:1]
        if (
            prompt
            and not message.has_bos
            and opening == [service.input_processor.tokenizer.bos_id] != prompt[:1]
        ):
            prompt = opening + prompt
    else:
        raise RequestError("text_content", "or token_content is required; clients before 0.2.2 send neither")
    # An overlong prompt keeps its end, and leaves room for the answer.
    context = service.input_processor.info.max_model_len
    prompt = prompt[-(service.limits.max_input_tokens or context) :]
    if len(prompt) >= context:
        prompt = prompt[min(max_tokens, context // 2) - context :]
    return service.request(prompt, params, field)
