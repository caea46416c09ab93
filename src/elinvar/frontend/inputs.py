"""Turns what a user asks for into a checked `Request`, before anything reaches the engine."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import RequestError, SetupError
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.sampling.grammar import Grammar, format_part, joined
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.seeds import random_seed
from elinvar.text.chat.messages import Message
from elinvar.text.chat.template import ChatTemplate, read_given_template, read_template
from elinvar.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Message]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


class InputProcessor:
    """It keeps no state between requests, so any thread may call it."""

    def __init__(
        self, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions, info: EngineInfo
    ) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self._folder = folder
        self._options = options
        self._defaults = _sampling_defaults(folder) if options.generation_config else {}
        self._given_template = options.chat_template and self._compile(
            read_given_template(options.chat_template)
        )

    @property
    def has_chat_template(self) -> bool:
        return bool(self._given_template or read_template(self._folder))

    def params(self, **given: Any) -> SamplingParams:
        """Settings that are None or left out take the server's defaults."""
        return SamplingParams(
            **self._defaults | {name: value for name, value in given.items() if value is not None}
        )

    def encode(self, prompt: Prompt, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(checks.text(field, prompt), add_special_tokens)
        return checks.token_ids(field, prompt, self.info.vocab_size)

    def render(
        self,
        messages: Conversation,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        return self.template().render(messages, add_generation_prompt, variables)

    def template(self, with_tools: bool = False) -> ChatTemplate:
        return (with_tools and self._tool_template) or self._template

    def request(
        self,
        prompt: list[int],
        params: SamplingParams,
        field: str = "prompt",
        raw: bool = True,
        grammar: Grammar | None = None,
    ) -> Request:
        """`prompt` comes from `encode`. Only a `raw` completion may be empty by default. A `grammar`
        includes the format that `params` ask for. Checking that is slow, and belongs in a thread."""
        if not grammar and (part := format_part(params)):
            grammar = joined(part)
        limit, vocab_size = self.info.max_model_len, self.info.vocab_size
        if not prompt:
            raise RequestError(field, "must have at least one token")
        if len(prompt) >= limit:
            raise RequestError(
                field, f"has {len(prompt)} tokens, but the context limit is {limit}, the answer included"
            )
        checks.token_ids("logit_bias", params.logit_bias.keys(), vocab_size)
        checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        spellings = (spelling for word in params.bad_words for spelling in (word, " " + word.lstrip()))
        return Request(
            prompt=tuple(prompt),
            params=params,
            grammar=grammar,
            seed=random_seed() if params.seed is None else params.seed,
            allow_empty=(raw or self._options.allow_empty)
            if params.allow_empty is None
            else params.allow_empty,
            bad_sequences=tuple(
                tuple(ids) for text in spellings if (ids := self.encode(text, "bad_words", False))
            ),
        )

    def completions(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        """One request for each prompt; `prompts` may also be a single one."""
        batch: Sequence[Any] = [prompts] if isinstance(prompts, str) else checks.items("prompts", prompts)
        if batch and not hasattr(batch[0], "__len__"):
            batch = [batch]
        return [self.request(self.encode(prompt), each) for prompt, each in self._pair(batch, params)]

    def chats(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        variables: Mapping[str, Any] | None,
    ) -> list[Request]:
        """One request for each conversation; `messages` may also be a single one."""
        batch = checks.items("messages", messages)
        if not batch or not isinstance(batch[0], list | tuple):
            batch = [batch]
        return [
            self.request(
                self.encode(self.render(chat, True, variables), "messages", False),
                each,
                "messages",
                raw=False,
            )
            for chat, each in self._pair(batch, params)
        ]

    def _pair(self, batch: Sequence[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.params()] * len(batch)
        if len(params) != len(batch) or not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(
                "sampling_params", f"must be one SamplingParams, or a list of {len(batch)} of them"
            )
        return list(zip(batch, params, strict=True))

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.tokenizer.special_tokens, self._options.pinned_date())

    @cached_property
    def _template(self) -> ChatTemplate:
        if template := self._given_template or self._stored_template("default"):
            return template
        raise RequestError(
            "messages",
            "need a chat template, and this model has none; send a plain prompt, or give --chat-template",
        )

    @cached_property
    def _tool_template(self) -> ChatTemplate | None:
        return None if self._given_template else self._stored_template("tool_use")

    def _stored_template(self, name: str) -> ChatTemplate | None:
        try:
            source = read_template(self._folder, name)
            return None if source is None else self._compile(source)
        except SetupError as error:
            raise RequestError("messages", f"cannot be rendered: {error}") from error


def _sampling_defaults(folder: ModelFolder) -> dict[str, Any]:
    stored = folder.generation_config
    defaults = {name: stored[name] for name in _MODEL_DEFAULTS if stored.get(name) is not None}
    if stored.get("max_new_tokens") is not None:
        defaults["max_tokens"] = stored["max_new_tokens"]
    if stored.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise SetupError(f"in {folder.path / 'generation_config.json'}, {error}") from error
    return defaults
