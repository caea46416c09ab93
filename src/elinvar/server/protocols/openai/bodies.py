"""Request bodies, and the sampling settings that they stand for."""

from typing import Any, ClassVar

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams
from elinvar.server.preparation.bodies import Harmless, ModelBody
from elinvar.server.preparation.parsing import Body
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import ANY_OBJECT, format_settings
from elinvar.server.serializing import Json
from elinvar.text.chat.tools import read_tools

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
    """The fields that completions and chat completions share."""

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
        settings["seed"] = None if self.seed == -1 else self.seed
        settings["logit_bias"] = self._biases()
        settings["beam_width"] = self.beam_width or (self.n if self.use_beam_search else None)
        _, format_setting = self.structured_output()
        return served.input_processor.params(**settings | overrides | format_setting)

    def keep_last(self, served: ServedModel) -> int | None:
        """How many tokens the prompt is truncated to. On the wire, -1 stands for as many as fit."""
        if self.truncate_prompt_tokens is None:
            return None
        if self.truncate_prompt_tokens == -1:
            return served.max_input_tokens
        return checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)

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
    """The fields that decide a chat's prompt, besides its messages."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    def to_chat(self, messages: list[Json]) -> Chat:
        return Chat(
            messages,
            tool_use=read_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
            add_special_tokens=bool(self.add_special_tokens),
        )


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


class ChatBody(GenerationBody, ChatPrompt, ThinkingBudgetFields):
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
