"""Request bodies, and the sampling settings that they stand for."""

from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams
from elinvar.server.bodies import Harmless, ModelBody
from elinvar.server.chat import Chat
from elinvar.server.http import Body, Json
from elinvar.server.protocols.openai.tools import read_tools
from elinvar.server.service import Service
from elinvar.server.structured_output import ANY_OBJECT, format_settings

_VLLM_FORMATS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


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
    UNSUPPORTED: ClassVar[Harmless] = {"allowed_token_ids": (), "logits_processors": ([],)}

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
    response_format: Any = None
    structured_outputs: Json | None = None

    def format(self) -> tuple[str, Json]:
        """The field that asks for a format, and the settings that it stands for."""
        extra, structured = self.model_extra or {}, self.structured_outputs or {}
        asked = {"response_format": format_settings("response_format", self.response_format)}
        for wire, name in _VLLM_FORMATS.items():
            for field, value in (
                (f"guided_{wire}", extra.get(f"guided_{wire}")),
                (f"structured_outputs.{wire}", structured.get(wire)),
            ):
                asked[field] = {} if value is None else {name: value}
        asked["structured_outputs.json_object"] = (
            {"json_schema": ANY_OBJECT} if structured.get("json_object") else {}
        )
        if unknown := [
            key for key, value in structured.items() if value and key not in (*_VLLM_FORMATS, "json_object")
        ]:
            raise RequestError(f"structured_outputs.{unknown[0][:40]}", "is not supported")
        if len(given := [(field, settings) for field, settings in asked.items() if settings]) > 1:
            raise RequestError(given[1][0], f"cannot be combined with {given[0][0]}")
        return given[0] if given else ("response_format", {})

    def sampling_params(self, service: Service, **settled: Any) -> SamplingParams:
        self.refuse_unsupported()
        if self.temperature is not None:
            checks.number("temperature", self.temperature, 0, 2)
        given = {name: getattr(self, name) for name in _SameAsParams.model_fields}
        given |= {"seed": None if self.seed == -1 else self.seed, "logit_bias": self._biases()}
        return service.params(
            **given | settled | self.format()[1],
            beam_width=self.beam_width or (self.n if self.use_beam_search else None),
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
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    def chat(self, messages: list[Json]) -> Chat:
        return Chat(
            messages,
            read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {}),
            self.add_generation_prompt is not False,
            bool(self.continue_final_message),
            bool(self.add_special_tokens),
        )


def effort_variables(effort: str | None) -> Json:
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}


class ChatBody(GenerationBody, ChatPrompt):
    UNSUPPORTED = GenerationBody.UNSUPPORTED | {
        "audio": (),
        "chat_template": (),
        "documents": ([],),
        "echo": (False,),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }

    messages: list[Json]
    max_completion_tokens: Any = None
    logprobs: bool | None = None
    top_logprobs: Any = None


class TokenizeBody(ModelBody, ChatPrompt):
    prompt: str | None = None
    messages: list[Json] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Any
