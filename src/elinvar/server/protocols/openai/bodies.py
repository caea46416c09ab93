"""Request bodies, and the sampling settings that they stand for."""

import math
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypedDict

import pydantic

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import ANY_OBJECT, format_settings
from elinvar.server.protocols.openai import unsupported
from elinvar.server.protocols.openai.chat_messages import read_messages
from elinvar.server.serializing import Json
from elinvar.text.chat.tools import read_tools

_VLLM_FORMATS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


def as_integer(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


Count: TypeAlias = Annotated[Any, pydantic.AfterValidator(as_integer)]
"""An integer that is checked later. It may be written as 16.0, as tables and sliders write it."""


class Truncation(TypedDict, total=False):
    """How many of a prompt's tokens are kept, and which."""

    keep_last: int
    keep_first: int


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _SameAsParams(Body):
    """Fields that go to `SamplingParams` as they are, and are checked there."""

    n: Count = None
    temperature: Any = None
    top_k: Count = None
    top_p: Any = None
    min_p: Any = None
    typical_p: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    bad_words: Any = None
    allowed_token_ids: Any = None
    min_tokens: Count = None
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


class ThinkingBudgetFields(Body):
    """A thinking budget, under vLLM's name and llama.cpp's two. On the wire, -1 stands for none."""

    thinking_token_budget: Any = None
    reasoning_budget_tokens: Any = None
    thinking_budget_tokens: Any = None

    def thinking_budget(self) -> int | None:
        for name in ThinkingBudgetFields.model_fields:
            if (value := getattr(self, name)) is not None and checks.integer(name, value, -1) >= 0:
                return int(value)
        return None


class GenerationBody(ModelBody, _SameAsParams, ThinkingBudgetFields):
    """The fields that completions and chat completions share."""

    seed: Count = None
    max_tokens: Count = None
    max_completion_tokens: Count = None
    best_of: Any = None
    logit_bias: Any = None
    use_beam_search: bool | None = None
    beam_width: Any = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: Any = None
    structured_outputs: Json | None = None

    # llama.cpp's names.
    n_cmpl: Count = None
    n_predict: Count = None
    n_probs: Count = None
    repeat_penalty: Any = None
    repeat_last_n: Any = None
    json_schema: Any = None
    grammar: Any = None

    def structured_output(self) -> tuple[str, Json]:
        """The field that asks for a format, and the sampling settings that it stands for."""
        extra = self.model_extra or {}
        structured = self.structured_outputs or {}
        asked = {"response_format": format_settings("response_format", self.response_format)}
        for wire_name, setting in _VLLM_FORMATS.items():
            if (value := extra.get(f"guided_{wire_name}")) is not None:
                asked[f"guided_{wire_name}"] = {setting: value}
            if (value := structured.get(wire_name)) is not None:
                asked[f"structured_outputs.{wire_name}"] = {setting: value}
        for name in ("json_schema", "grammar"):
            if (value := getattr(self, name)) not in (None, ""):
                asked[name] = {name: value}
        if structured.get("json_object"):
            asked["structured_outputs.json_object"] = {"json_schema": ANY_OBJECT}
        for key, value in structured.items():
            if value and key not in (*_VLLM_FORMATS, "json_object"):
                raise RequestError(f"structured_outputs.{key[:40]}", "is not supported")
        fields = [field for field, settings in asked.items() if settings] or ["response_format"]
        if len(fields) > 1:
            raise RequestError(fields[1], f"cannot be combined with {fields[0]}")
        return fields[0], asked[fields[0]]

    def sampling_params(self, served: ServedModel, **overrides: Any) -> SamplingParams:
        """`overrides` are the settings that each route reads in its own way."""
        self.refuse_unsupported()
        if self.temperature is not None:
            checks.number("temperature", self.temperature, 0, 2)
        settings = {name: getattr(self, name) for name in _SameAsParams.model_fields}
        settings["n"] = self.under_any_name("n", "n_cmpl")[1]
        settings["repetition_penalty"] = self.under_any_name("repetition_penalty", "repeat_penalty")[1]
        settings["seed"] = None if self.seed == -1 else self.seed
        settings["stop"] = without_empty(self.stop)
        settings["logit_bias"] = self._biases()
        settings["beam_width"] = self.beam_width or (settings["n"] if self.use_beam_search else None)
        settings["thinking_token_budget"] = self.thinking_budget()
        _, format_setting = self.structured_output()
        params = served.input_processor.params(**settings | overrides | format_setting)
        if self.best_of not in (None, 1, params.n):
            raise RequestError("best_of", "is not supported, unless it equals n")
        has_penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        if has_penalty and self.repeat_last_n not in (None, -1):
            raise RequestError("repeat_last_n", "is not supported: penalties have no window, as with -1")
        return params

    def under_any_name(self, *names: str) -> tuple[str, Any]:
        """The first of a setting's names that has a value, and that value."""
        given = ((name, getattr(self, name)) for name in names)
        return next((pair for pair in given if pair[1] is not None), (names[0], None))

    def token_limit(self, served: ServedModel, least: int) -> int | None:
        """The most tokens in an answer, if the body says. On the wire, -1 stands for as many as fit."""
        name, limit = self.under_any_name("max_completion_tokens", "max_tokens", "n_predict")
        if limit == -1:
            return served.info.max_model_len
        return None if limit is None else checks.integer(name, limit, least)

    def truncation(self, served: ServedModel) -> Truncation:
        """On the wire, -1 stands for as many tokens as fit."""
        if self.truncate_prompt_tokens is None:
            return {}
        count = served.max_input_tokens
        if self.truncate_prompt_tokens != -1:
            count = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        return {"keep_first": count} if self.truncation_side == "right" else {"keep_last": count}

    def _biases(self) -> dict[int, float]:
        """llama.cpp's clients may send a list of pairs, and false for a token that they do not want."""
        given = self.logit_bias or {}
        biases = {}
        try:
            for token, bias in given.items() if isinstance(given, dict) else given:
                number = -100 if bias is False else checks.number("logit_bias", bias, -math.inf, math.inf)
                biases[int(str(token))] = min(max(number, -100), 100)
        except (TypeError, ValueError):
            raise RequestError("logit_bias", "must map token ids to numbers") from None
        return biases


class CompletionBody(GenerationBody):
    UNSUPPORTED: ClassVar[Harmless] = unsupported.IN_COMPLETIONS

    prompt: Any
    suffix: str | None = None
    echo: bool | None = None
    logprobs: Count = None


class ChatPrompt(Body):
    """The fields that decide a chat's prompt, besides its messages."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    documents: list[Json] | None = None

    def to_chat(self, served: ServedModel, messages: list[Json]) -> Chat:
        return Chat(
            read_messages(served.left_out, messages),
            documents=self.documents or (),
            tool_use=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            add_special_tokens=bool(self.add_special_tokens),
        )


class ChatBody(GenerationBody, ChatPrompt):
    UNSUPPORTED: ClassVar[Harmless] = unsupported.IN_CHATS

    messages: list[Json]
    logprobs: bool | None = None
    top_logprobs: Count = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None


class TokenizeBody(ModelBody, ChatPrompt):
    UNSUPPORTED: ClassVar[Harmless] = unsupported.IN_CHAT_PROMPTS

    prompt: str | None = None
    messages: list[Json] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Any


def without_empty(stop: object) -> object:
    """An empty stop string stops nothing, and forms with an unfilled field send one."""
    if isinstance(stop, list):
        return [each for each in stop if each != ""]
    return None if stop == "" else stop
