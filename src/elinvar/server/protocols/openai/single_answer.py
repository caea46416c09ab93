"""The sampling fields of Chat Completions, for the routes whose reply holds one answer."""

from dataclasses import replace
from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.server.preparation.bodies import Harmless
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named, format_settings
from elinvar.server.protocols.openai import unsupported
from elinvar.server.protocols.openai.bodies import GenerationBody

# They ask for what these replies have no place for.
_ONLY_IN_CHATS = ("n_probs", "prompt_logprobs", "return_token_ids", "return_tokens_as_token_ids")


class SingleAnswerBody(GenerationBody):
    """Responses and Messages take these beside their own, so that none is ignored there."""

    UNSUPPORTED: ClassVar[Harmless] = unsupported.IN_CHATS | {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "documents": ([],),
        "include_reasoning": (True,),
        "logprobs": (False,),
    }

    reasoning_effort: str | None = None

    def chat_request(
        self, served: ServedModel, chat: Chat, format_field: str, own_format: object, **settings: Any
    ) -> ChatRequest:
        """`own_format` is the value of the route's `format_field`. `settings` overrule the shared fields."""
        name, samples = self.under_any_name("n", "n_cmpl")
        if samples not in (None, 1):
            raise RequestError(name, "must be 1 on this route")
        for name in _ONLY_IN_CHATS:
            if getattr(self, name):
                raise RequestError(name, "is not supported on this route; use /v1/chat/completions")
        shared_field, shared_format = self.structured_output()
        asked_format = format_settings(format_field, own_format)
        if shared_format and asked_format:
            raise RequestError(shared_field, f"cannot be combined with {format_field}")
        # These routes do not have Chat Completions' ceiling on the temperature.
        shared = self.model_copy(update={"temperature": None, "prompt_logprobs": None})
        chat = replace(chat, add_special_tokens=bool(self.add_special_tokens))
        with format_named(shared_field if shared_format else format_field):
            params = shared.sampling_params(served, temperature=self.temperature, **settings, **asked_format)
            return served.input_processor.chat(chat, params, **self.truncation(served))
