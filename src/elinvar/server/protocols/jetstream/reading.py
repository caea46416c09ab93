"""In the sandbox: turns a DecodeRequest into the engine's request."""

from dataclasses import asdict
from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.server.preparation.parsing import Data
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.protos import POOL, decode, message_class

_DecodeRequest = message_class(POOL.FindMessageTypeByName("jetstream_proto.DecodeRequest"))


_MAX_NAME_CHARS = 1000


def read_decode(served: ServedModel, data: Data) -> tuple[Request, bool]:
    """The request, and whether its replies have text."""
    message = decode(_DecodeRequest, data)
    served.expect_stream(True)
    return _to_request(served, message), message.HasField("text_content")


def read_adapter_id(served: ServedModel, data: Data) -> str:
    return str(decode(_DecodeRequest, data).lora_adapter_id[:_MAX_NAME_CHARS])


def _to_request(served: ServedModel, message: Any) -> Request:
    served.check_adapter("lora_adapter_id", message.lora_adapter_id)
    max_tokens = checks.integer("max_tokens", message.max_tokens, 1)
    settings = asdict(served.options.jetstream_params())
    settings |= {"n": message.num_samples or 1, "max_tokens": max_tokens}
    with renamed_fields({"n": "num_samples"}):
        params = served.input_processor.params(**settings)
    field = message.WhichOneof("content")
    prompt = _prompt(served, message, field)
    # An overlong prompt keeps its end, and leaves room for the answer.
    context = served.info.max_model_len
    keep_last = served.limits.max_input_tokens or context
    if min(len(prompt), keep_last) >= context:
        keep_last = context - min(max_tokens, context // 2)
    return served.input_processor.completion(prompt, params, field, keep_last=keep_last)


def _prompt(served: ServedModel, message: Any, field: str | None) -> list[int]:
    """The prompt's ids. They get a BOS token where a text would, unless `has_bos` is set."""
    if field == "text_content":
        text = message.text_content.text
        return served.input_processor.encode(text, field, add_special_tokens=not message.has_bos)
    if field != "token_content":
        raise RequestError("text_content", "or token_content is required; clients before 0.2.2 send neither")
    ids = served.input_processor.encode(list(message.token_content.token_ids), field)
    bos_id = served.tokenizer.added_bos_id
    if ids and not message.has_bos and bos_id is not None and ids[0] != bos_id:
        return [bos_id, *ids]
    return ids
