"""GET /tokenizer_info, as vLLM has it."""

from starlette.requests import Request
from starlette.responses import Response

from elinvar.server.http import json_response
from elinvar.server.service import Service


async def tokenizer_info(service: Service, http: Request) -> Response:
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
