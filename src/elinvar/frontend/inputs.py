"""The input pipeline: it turns any protocol's prompt or chat into a finished `Request`.

chat -> render -> text -> encode -> token ids -> truncate -> check, constrain and seed -> Request
"""

import copy
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, Self, TypeAlias

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.templates import read_template
from elinvar.errors import RequestError, SetupError
from elinvar.frontend.chat_request import Chat, ChatRequest, Conversation
from elinvar.frontend.reply_grammar import reply_grammar
from elinvar.request.defaults import sampling_defaults
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.sampling.grammar import Grammar, format_part, joined
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.rules import Counting
from elinvar.sampling.seeds import random_seed
from elinvar.text.chat.messages import normalize
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.chat.tools import ToolUse
from elinvar.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class InputLimits(Protocol):
    """A server's limits on what it takes. The Python API has none."""

    def check(self, limit: str, field: str, size: int) -> None:
        """Raises `RequestError` for `field`, if `size` is over the limit of that name."""


class InputProcessor:
    """Makes every `Request`. Bad input raises `RequestError`, which names its field.

    Tokenizing and checking a grammar are slow, so a server calls it in a thread. It keeps no state
    between requests, so any thread may.
    """

    def __init__(
        self, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions, info: EngineInfo
    ) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self._folder = folder
        self._options = options
        self._limits: InputLimits | None = None
        self._defaults = sampling_defaults(folder, options)
        self._given_template: ChatTemplate | None = None
        if options.chat_template:
            self._given_template = self._compile(options.chat_template)

    def with_limits(self, limits: InputLimits) -> Self:
        limited = copy.copy(self)
        limited._limits = limits
        return limited

    @property
    def has_chat_template(self) -> bool:
        return bool(self._given_template or read_template(self._folder))

    def params(self, **given: Any) -> SamplingParams:
        """Checked settings. Those that are None or left out take the model's defaults."""
        settings = {name: value for name, value in given.items() if value is not None}
        params = SamplingParams(**self._defaults | settings)
        self._check_limit("max_n", "n", params.n)
        self._check_limit("max_n", "beam_width", params.beam_width)
        self.check_stops("stop", params.stop)
        self.check_stops("bad_words", params.bad_words)
        return params

    def check_stops(self, field: str, stops: Sequence[Prompt]) -> None:
        """Holds stops or bad words, as texts or as token ids, to the limits."""
        self._check_limit("max_stop_strings", field, len(stops))
        self._check_limit("max_stop_chars", field, max(map(len, stops), default=0))

    def render(self, chat: Chat) -> str:
        """The text of a chat's prompt."""
        template = self._template_for(chat)
        tools = chat.tool_use.shown
        if not chat.continue_final_message:
            return template.render(chat.messages, chat.add_generation_prompt, chat.template_kwargs, tools)
        *earlier, last = normalize(chat.messages)
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise RequestError("messages", "can be continued only if the last is an assistant's text")
        return template.render(earlier, True, chat.template_kwargs, tools) + str(last["content"])

    def encode(self, prompt: Prompt, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        """The checked token ids of a text, or a checked copy of token ids."""
        if isinstance(prompt, str):
            self._check_limit("max_prompt_chars", field, len(prompt))
        return self._token_ids(prompt, field, add_special_tokens)

    def encode_chat(self, chat: Chat) -> list[int]:
        return self.encode(self.render(chat), "messages", chat.add_special_tokens)

    def completion(
        self,
        prompt: Prompt,
        params: SamplingParams,
        field: str = "prompt",
        *,
        add_special_tokens: bool = True,
        keep_last: int | None = None,
        allow_empty: bool = False,
        counting: Counting = "answer",
        stop_sequences: Iterable[Sequence[int]] = (),
        bad_sequences: Iterable[Sequence[int]] = (),
    ) -> Request:
        """The request that continues a text or token ids.

        `field` is the protocol's name for the prompt, and `keep_last` truncates it to that many
        tokens. `allow_empty` is the protocol's default, which `params` overrule. The sequences come
        from `encode`.
        """
        ids = self.encode(prompt, field, add_special_tokens)
        return self._request(
            _truncated(ids, keep_last),
            params,
            field,
            allow_empty=allow_empty,
            counting=counting,
            stop_sequences=stop_sequences,
            bad_sequences=bad_sequences,
        )

    def chat(self, chat: Chat, params: SamplingParams, *, keep_last: int | None = None) -> ChatRequest:
        """The request that answers a chat. `keep_last` truncates its prompt to that many tokens."""
        text = self.render(chat)
        ids = _truncated(self.encode(text, "messages", chat.add_special_tokens), keep_last)
        if chat.plain_reply:
            return ChatRequest(self._request(ids, params, "messages"), ReplySpec())
        answer_format = format_part(params)
        spec = self._reply_spec(chat, text, is_structured=answer_format is not None)
        grammar = reply_grammar(self.tokenizer, spec, chat.tool_use, answer_format)
        request = self._request(ids, params, "messages", grammar=grammar, markers=spec.markers)
        return ChatRequest(request, spec)

    def completions(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        """The Python API's requests for one prompt or many."""
        batch: Sequence[Any] = [prompts] if isinstance(prompts, str) else checks.items("prompts", prompts)
        if batch and not hasattr(batch[0], "__len__"):  # It is one prompt's token ids.
            batch = [batch]
        return [
            self.completion(prompt, each, allow_empty=True)
            for prompt, each in zip(batch, self._params_for_each(params, len(batch)), strict=True)
        ]

    def chats(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        template_kwargs: Mapping[str, Any] | None,
        tool_use: ToolUse | None = None,
    ) -> list[ChatRequest]:
        """The Python API's requests for one conversation or many. Without `tool_use`, replies are plain."""
        batch = checks.items("messages", messages)
        if not batch or not isinstance(batch[0], list | tuple):  # It is one conversation's messages.
            batch = [batch]
        settings = Chat((), tool_use or ToolUse(), template_kwargs, plain_reply=tool_use is None)
        return [
            self.chat(replace(settings, messages=conversation), each)
            for conversation, each in zip(batch, self._params_for_each(params, len(batch)), strict=True)
        ]

    def _request(
        self,
        prompt: list[int],
        params: SamplingParams,
        field: str,
        *,
        allow_empty: bool = False,
        counting: Counting = "answer",
        stop_sequences: Iterable[Sequence[int]] = (),
        bad_sequences: Iterable[Sequence[int]] = (),
        grammar: Grammar | None = None,
        markers: Iterable[str] = (),
    ) -> Request:
        """The last stage. A `grammar` must include any format that `params` ask for."""
        self._check_limit("max_input_tokens", field, len(prompt))
        if not grammar and (answer_format := format_part(params)):
            grammar = joined(answer_format)
        self._check_length(field, len(prompt))
        checks.token_ids("logit_bias", params.logit_bias.keys(), self.info.vocab_size)
        checks.token_ids("stop_token_ids", params.stop_token_ids, self.info.vocab_size)
        empty_by_default = allow_empty or self._options.allow_empty
        marker_ids = map(self.tokenizer.control_id, markers)
        return Request(
            prompt=tuple(prompt),
            params=params,
            seed=random_seed() if params.seed is None else params.seed,
            allow_empty=empty_by_default if params.allow_empty is None else params.allow_empty,
            bad_sequences=tuple(map(tuple, [*self._bad_word_ids(params), *bad_sequences])),
            stop_sequences=tuple(map(tuple, stop_sequences)),
            counting=counting,
            grammar=grammar,
            shown_ids=tuple(token for token in marker_ids if token is not None),
        )

    def _reply_spec(self, chat: Chat, prompt: str, is_structured: bool) -> ReplySpec:
        template = self._template_for(chat)
        prompt = prompt.rstrip()
        thinking = template.thinking_format
        if thinking and (chat.continue_final_message or prompt.endswith(thinking.end)):
            thinking = None  # The prompt is past it.
        return ReplySpec(
            thinking=thinking,
            thinking_has_begun=thinking is not None and prompt.endswith(thinking.start),
            calls=template.call_format if chat.tool_use.callable else None,
            tools={tool.name: tool for tool in chat.tool_use.callable},
            is_structured=is_structured,
        )

    def _token_ids(self, prompt: Prompt, field: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(checks.text(field, prompt), add_special_tokens)
        return checks.token_ids(field, prompt, self.info.vocab_size)

    def _bad_word_ids(self, params: SamplingParams) -> list[list[int]]:
        """The tokens of each bad word, as it is and after a space."""
        spellings = (spelling for word in params.bad_words for spelling in (word, " " + word.lstrip()))
        encoded = (self._token_ids(text, "bad_words", add_special_tokens=False) for text in spellings)
        return [ids for ids in encoded if ids]

    def _check_length(self, field: str, length: int) -> None:
        limit = self.info.max_model_len
        if not length:
            raise RequestError(field, "must have at least one token")
        if length >= limit:
            raise RequestError(
                field, f"has {length} tokens, but the context limit is {limit}, the answer included"
            )

    def _check_limit(self, limit: str, field: str, size: int) -> None:
        if self._limits:
            self._limits.check(limit, field, size)

    def _params_for_each(self, params: Params, count: int) -> list[SamplingParams]:
        """Copies of a caller's settings, whose `logit_bias` the caller could otherwise still change."""
        if params is None:
            return [self.params()] * count
        if isinstance(params, SamplingParams):
            return [replace(params)] * count
        is_list = isinstance(params, Sized) and len(params) == count
        if not is_list or not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError("sampling_params", f"must be one SamplingParams, or a list of {count} of them")
        return [replace(each) for each in params]

    def _template_for(self, chat: Chat) -> ChatTemplate:
        if chat.tool_use.shown and self._tool_template:
            return self._tool_template
        return self._template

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

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.tokenizer.special_tokens, self._options.pinned_date())


def _truncated(ids: list[int], keep_last: int | None) -> list[int]:
    return ids if keep_last is None else ids[-keep_last:]
