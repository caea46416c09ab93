"""TGI's request, and the engine's request that it stands for."""

from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.fields import renamed_fields
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named, format_settings

_FIELDS = {"n": "best_of", "logprobs": "top_n_tokens"}


class Parameters(Body):
    do_sample: bool | None = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    typical_p: Any = None
    repetition_penalty: Any = None
    frequency_penalty: Any = None
    max_new_tokens: Any = None
    stop: Any = None
    truncate: Any = None
    seed: Any = None
    best_of: Any = None
    top_n_tokens: Any = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    allow_empty: Any = None
    cache_salt: Any = None
    watermark: bool | None = None
    grammar: Any = None
    adapter_id: Any = None

    @property
    def is_sampled(self) -> bool:
        """Whether tokens are sampled. A temperature of 1 alone leaves a request greedy."""
        filtered = any(value is not None for value in (self.top_k, self.top_p, self.typical_p))
        return self.temperature != 0 and bool(self.do_sample or self.temperature not in (None, 1) or filtered)

    def keep_last(self) -> int | None:
        """How many tokens the inputs are truncated to."""
        return None if self.truncate is None else checks.integer("truncate", self.truncate, 1)


class GenerateBody(Body):
    inputs: str
    parameters: Parameters | None = None
    stream: bool | None = None

    @property
    def settings(self) -> Parameters:
        return self.parameters or Parameters(do_sample=True)

    def to_request(self, served: ServedModel, streamed: bool) -> Request:
        given = self.settings
        if given.watermark:
            raise RequestError("watermark", "is not supported")
        served.check_adapter("adapter_id", given.adapter_id)
        if streamed and given.decoder_input_details:
            raise RequestError("decoder_input_details", "cannot be streamed")
        if streamed and given.best_of not in (None, 1):
            raise RequestError("best_of", "cannot be streamed")
        if given.max_new_tokens is not None:
            checks.integer("max_new_tokens", given.max_new_tokens, 1)
        with renamed_fields(_FIELDS), format_named("grammar"):
            params = served.input_processor.params(
                temperature=given.temperature if given.is_sampled else 0,
                top_k=given.top_k,
                top_p=given.top_p,
                typical_p=given.typical_p,
                repetition_penalty=given.repetition_penalty,
                frequency_penalty=given.frequency_penalty,
                max_tokens=given.max_new_tokens,
                stop=given.stop,
                include_stop_str_in_output=True,
                seed=given.seed,
                n=given.best_of,
                logprobs=given.top_n_tokens or 0,
                prompt_logprobs=0 if given.decoder_input_details else None,
                allow_empty=given.allow_empty,
                cache_salt=given.cache_salt,
                **format_settings("grammar", given.grammar),
            )
            request = served.input_processor.completion(
                self.inputs, params, "inputs", keep_last=given.keep_last(), counting="share of text"
            )
        limit = served.info.max_model_len
        length = len(request.prompt)
        if length + (given.max_new_tokens or 0) > limit:
            raise RequestError(
                "max_new_tokens",
                f"is {given.max_new_tokens} after {length} input tokens, but the total must be at "
                f"most {limit}",
            )
        return request
