"""Request bodies, and the sampling settings that they stand for."""

from typing import Any, ClassVar

import pydantic

from elinvar.api.errors import ApiError
from elinvar.api.http import Body, Json
from elinvar.api.service import Service
from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams


class ModelBody(Body):
    model: str | None = None

    def check_model(self, service: Service) -> None:
        if not service.serves(self.model):
            raise ApiError(
                404, f"model {str(self.model)[:200]!r} is not served here; {service.name!r} is", "model"
            )


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _SameAsParams(Body):
    """Fields that go to `SamplingParams` as they are, and are checked there."""

    n: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    typical_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    bad_words: Any = None
    min_tokens: Any = None
    stop: Any = None
    stop_token_ids: Any = None
    include_stop_str_in_output: Any = None
    ignore_eos: Any = None
    allow_empty: Any = None
    skip_special_tokens: Any = None
    prompt_logprobs: Any = None
    logprobs_mode: Any = None
    length_penalty: Any = None
    cache_salt: Any = None


class GenerationBody(ModelBody, _SameAsParams):
    model_config = pydantic.ConfigDict(extra="allow")

    UNSUPPORTED: ClassVar[dict[str, tuple[object, ...]]] = {
        "allowed_token_ids": (),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "logits_processors": ([],),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
    }
    """Fields that would change the answer, each with its harmless values besides null."""

    seed: Any = None
    max_tokens: Any = None
    logit_bias: dict[str, float] | None = None
    use_beam_search: bool | None = None
    beam_width: Any = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def sampling_params(self, service: Service, **settled: Any) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value not in (None, *self.UNSUPPORTED[name]):
                raise RequestError(name, "is not supported")
        if self.temperature is not None:
            checks.number("temperature", self.temperature, 0, 2)
        given = {name: getattr(self, name) for name in _SameAsParams.model_fields}
        given |= {"seed": None if self.seed == -1 else self.seed, "logit_bias": self._biases()}
        return service.params(
            **given | settled, beam_width=self.beam_width or (self.n if self.use_beam_search else None)
        )

    def truncated(self, service: Service, prompt: list[int]) -> list[int]:
        """Keeps the prompt's end, if asked to; -1 stands for as much as fits."""
        if self.truncate_prompt_tokens == -1:
            return prompt[-service.max_input_tokens :]
        if self.truncate_prompt_tokens is None:
            return prompt
        return prompt[-checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1) :]

    def _biases(self) -> dict[int, float]:
        try:
            return {int(token): min(max(bias, -100), 100) for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise RequestError("logit_bias", "must have token ids as its keys") from None


class CompletionBody(GenerationBody):
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {"best_of": (1,), "prompt_embeds": (), "suffix": ("",)}

    prompt: Any
    echo: bool | None = None
    logprobs: Any = None


class ChatPrompt(Body):
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json | None = None

    def render(self, service: Service, messages: list[Json]) -> str:
        return service.resolver.render(
            messages, self.add_generation_prompt is not False, self.chat_template_kwargs
        )


class ChatBody(GenerationBody, ChatPrompt):
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {
        "audio": (),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "echo": (False,),
        "functions": ([],),
        "modalities": (["text"],),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }

    messages: list[Json]
    max_completion_tokens: Any = None
    logprobs: bool | None = None
    top_logprobs: Any = None


class TokenizeBody(ModelBody, ChatPrompt):
    prompt: str | None = None
    messages: list[Json] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Any
