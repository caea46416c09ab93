"""The input pipeline: it turns any protocol's prompt or chat into a finished `Request`.

chat -> render -> text -> encode -> token ids -> truncate -> check, constrain and seed -> Request

Texts to embed and pairs to score take the shorter way in `pooling/`.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self, TypeAlias

from elinvar.checkpoint.folder import ModelFolder
from elinvar.errors import ContextLengthError, RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest, Conversation, reply_spec
from elinvar.frontend.chat_templates import ChatTemplates
from elinvar.frontend.guard import Guard, blaming
from elinvar.frontend.input_limits import InputLimits
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.embedding import EmbeddingInputs
from elinvar.frontend.pooling.options import EmbedOptions, PairOptions
from elinvar.frontend.pooling.pairs import PairInputs
from elinvar.frontend.reply_grammar import reply_grammar
from elinvar.frontend.thinking import thinking_budget
from elinvar.request.defaults import sampling_defaults
from elinvar.request.events import EngineInfo
from elinvar.request.options import EngineOptions
from elinvar.request.pooling import Task
from elinvar.request.request import Request, TokenIds
from elinvar.sampling import checks
from elinvar.sampling.grammar import Format, Grammar, Part, format_of, format_part, joined
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.rules import Counting
from elinvar.sampling.seeds import random_seed
from elinvar.sampling.thinking import ThinkingBudget
from elinvar.text.chat.messages import last_question
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.chat.tools import ToolUse
from elinvar.text.control_tokens import ChatText, ControlTokens
from elinvar.text.infill import Infill
from elinvar.text.slices import SLICE_CHARS
from elinvar.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None

TASK_KINDS: dict[Task, str] = {"generate": "a text generator", "embed": "an embedder", "rerank": "a reranker"}


class InputProcessor:
    """Makes every `Request`. Bad input raises `RequestError`, which names its field.

    It is slow, so a server calls it in a sandbox process. It keeps no state between calls, so any
    thread may.
    """

    def __init__(
        self, folder: ModelFolder, tokenizer: Tokenizer, options: EngineOptions, info: EngineInfo
    ) -> None:
        if info.pooling and info.pooling.lower_case:
            tokenizer = tokenizer.lower_cased()
        self.tokenizer = tokenizer
        self.info = info
        self.templates = ChatTemplates(folder, tokenizer, options)
        self._options = options
        self._defaults = sampling_defaults(folder, options)
        self._guard = Guard()
        self._limits: InputLimits | None = None
        self._format_part: Callable[[Format], Part] = partial(_checked_format, self._guard)
        self._bad_word_ids: Callable[[tuple[str, ...]], list[TokenIds]] = self._encode_bad_words

    def for_call(self, limits: InputLimits | None = None) -> Self:
        """A copy for one call, which does the work for settings that its prompts share only once."""
        own = copy.copy(self)
        own._limits = limits
        own._format_part = cache(self._format_part)
        own._bad_word_ids = cache(self._bad_word_ids)
        return own

    def close(self) -> None:
        self._guard.close()

    def require(self, task: Task) -> None:
        """Refuses a request that is for another kind of model."""
        if self.info.task != task:
            kind = TASK_KINDS[self.info.task]
            raise RequestError("model", f"is {kind}, and this request needs {TASK_KINDS[task]}")

    def embeddings(self, texts: object, options: EmbedOptions, field: str = "texts") -> PoolingBatch:
        """The requests for the vectors of one text, of one list of token ids, or of a list of either."""
        self.require("embed")
        return EmbeddingInputs(self.tokenizer, self.info, self._limits, options).requests(texts, field)

    def pairs(self, query: object, documents: object, options: PairOptions) -> PoolingBatch:
        """The requests for each document's score. `query` is one text, or a list with one for each."""
        self.require("rerank")
        assert self.info.pooling
        form = self.templates.pair_form(self.info.pooling.pair_template)
        return PairInputs(self.tokenizer, form, self.info, self._limits, options).requests(query, documents)

    def params(self, **given: Any) -> SamplingParams:
        """Checked settings. Those that are None or left out take the model's defaults."""
        self.require("generate")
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
        """The text of a chat's prompt, to be read. Tokenizing it needs `chat_text`."""
        return self.chat_text(chat).text

    def chat_text(self, chat: Chat) -> ChatText:
        template = self._template_for(chat)
        provenance = self.templates.provenance(template)
        with blaming("messages"):
            try:
                return provenance.render(partial(chat.render, template))
            except RecursionError:
                raise RequestError("messages", "are nested too deeply") from None

    def control_tokens(self, chat: Chat) -> ControlTokens:
        return self.templates.provenance(self._template_for(chat)).controls

    def encode(self, prompt: Prompt, field: str = "prompt", add_special_tokens: bool = True) -> list[int]:
        """The checked token ids of a text, or a checked copy of token ids."""
        if isinstance(prompt, str):
            self._check_limit("max_prompt_chars", field, len(prompt))
        return self._token_ids(prompt, field, add_special_tokens)

    def encode_chat(self, chat: Chat) -> list[int]:
        rendered = self.chat_text(chat)
        self._check_limit("max_prompt_chars", "messages", len(rendered.text))
        return self._chat_ids(chat, rendered)

    def completion(
        self,
        prompt: Prompt,
        params: SamplingParams,
        field: str = "prompt",
        *,
        add_special_tokens: bool = True,
        keep_last: int | None = None,
        keep_first: int | None = None,
        allow_empty: bool = False,
        counting: Counting = "answer",
        stop_sequences: Iterable[Sequence[int]] = (),
        bad_sequences: Iterable[Sequence[int]] = (),
    ) -> Request:
        """The request that continues a text or token ids.

        `field` is the protocol's name for the prompt, and `keep_last` or `keep_first` truncates it to that
        many tokens. `allow_empty` is the protocol's default, which `params` overrule. The sequences come
        from `encode`.
        """
        self.require("generate")
        encode = partial(self._token_ids, prompt, field, add_special_tokens)
        return self._request(
            self._prompt_ids(prompt, field, encode, keep_last, keep_first),
            params,
            field,
            allow_empty=allow_empty,
            counting=counting,
            stop_sequences=stop_sequences,
            bad_sequences=bad_sequences,
        )

    def infill(
        self, prefix: Prompt, suffix: str, params: SamplingParams, add_special_tokens: bool
    ) -> Request:
        """The request for the text that belongs between two others."""
        if not (infill := Infill.of(self.tokenizer)):
            raise RequestError("suffix", "is not supported by this model, which has no tokens for filling in")
        before = self.encode(prefix, "prompt", add_special_tokens=False) if prefix else []
        after = self.encode(suffix, "suffix", add_special_tokens=False)
        bos_id = self.tokenizer.added_bos_id if add_special_tokens else None
        ids = [*([] if bos_id is None else [bos_id]), *infill.prompt(before, after)]
        ids = checks.token_ids("suffix", ids, self.info.vocab_size)
        return self._request(ids, params, "prompt", allow_empty=True, turn_end_ids=infill.end_ids)

    def chat(
        self,
        chat: Chat,
        params: SamplingParams,
        *,
        keep_last: int | None = None,
        keep_first: int | None = None,
        history: Sequence[int] = (),
    ) -> ChatRequest:
        """The request that answers a chat. Its prompt is truncated as in `completion`.

        `history` comes from `encode`: the tokens of earlier turns, which go before the chat's own.
        """
        template = self._template_for(chat)
        rendered = self.chat_text(chat)
        text = rendered.text
        binds_at_once = chat.plain_reply and format_of(params) is not None
        if binds_at_once and template.channel_format and not chat.continue_final_message:
            text += "".join(template.channel_format.answer_header)
        encode = partial(self._chat_ids, chat, replace(rendered, text=text))
        ids = self._prompt_ids(text, "messages", encode, keep_last, keep_first)
        if history:
            ids = [*history, *(ids[1:] if ids[:1] == [self.tokenizer.added_bos_id] else ids)]
        with blaming("messages"):
            turns = self.templates.turns(template)

        answer_format = None if chat.plain_reply else self._answer_format(params)
        spec = ReplySpec() if binds_at_once else reply_spec(template, chat, text, answer_format is not None)
        budget = thinking_budget(self.tokenizer, template, chat, params, spec)
        markers = spec.markers
        if chat.plain_reply:
            if not budget and spec.thinking and spec.thinking.is_readable_without_markers:
                markers = []
            spec = ReplySpec()
        request = self._request(
            ids,
            params,
            "messages",
            is_chat=True,
            grammar=reply_grammar(self.tokenizer, self._guard, spec, chat.tool_use, answer_format),
            markers=markers,
            turn_end_ids=turns.end_ids,
            branch_points=() if history else turns.branch_points(ids, text, last_question(chat.messages)),
            budget=budget,
        )
        return ChatRequest(request, spec)

    def completions(self, prompts: Prompt | Sequence[Prompt], params: Params) -> list[Request]:
        """The Python API's requests for one prompt or many."""
        batch: Sequence[Any] = [prompts] if isinstance(prompts, str) else checks.items("prompts", prompts)
        if batch and not hasattr(batch[0], "__len__"):  # It is one prompt's token ids.
            batch = [batch]
        processor = self.for_call()
        return [
            processor.completion(prompt, each, allow_empty=True)
            for prompt, each in zip(batch, self._params_for_each(params, len(batch)), strict=True)
        ]

    def chats(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params,
        template_kwargs: Mapping[str, Any] | None,
        tool_use: ToolUse | None = None,
        reasoning_effort: str | None = None,
    ) -> list[ChatRequest]:
        """The Python API's requests for one conversation or many. Without `tool_use`, replies are plain."""
        batch = checks.items("messages", messages)
        if not batch or not isinstance(batch[0], list | tuple):  # It is one conversation's messages.
            batch = [batch]
        if reasoning_effort is not None:
            checks.text("reasoning_effort", reasoning_effort)
        settings = Chat(
            (),
            tool_use or ToolUse(),
            template_kwargs,
            plain_reply=tool_use is None,
            reasoning_effort=reasoning_effort,
        )
        processor = self.for_call()
        return [
            processor.chat(replace(settings, messages=conversation), each)
            for conversation, each in zip(batch, self._params_for_each(params, len(batch)), strict=True)
        ]

    def _request(
        self,
        prompt: list[int],
        params: SamplingParams,
        field: str,
        *,
        is_chat: bool = False,
        allow_empty: bool = False,
        counting: Counting = "answer",
        stop_sequences: Iterable[Sequence[int]] = (),
        bad_sequences: Iterable[Sequence[int]] = (),
        grammar: Grammar | None = None,
        markers: Iterable[str] = (),
        turn_end_ids: Iterable[int] = (),
        branch_points: tuple[int, ...] = (),
        budget: ThinkingBudget | None = None,
    ) -> Request:
        """The last stage. A `grammar` must include any format that `params` ask for."""
        if params.thinking_token_budget is not None and not is_chat:
            raise RequestError("thinking_token_budget", "applies only to chats")
        self._check_limit("max_input_tokens", field, len(prompt))
        if not grammar and (answer_format := self._answer_format(params)):
            grammar = joined(answer_format)
        self._check_length(field, len(prompt))
        vocab_size = self.info.vocab_size
        checks.token_ids("logit_bias", params.logit_bias.keys(), vocab_size)
        checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        checks.token_ids("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
        if budget:
            checks.token_ids("thinking_token_budget", budget.closing + budget.final_closing, vocab_size)
        empty_by_default = allow_empty or self._options.allow_empty
        marker_ids = map(self.tokenizer.control_id, markers)
        request = Request(
            prompt=tuple(prompt),
            params=params,
            seed=random_seed() if params.seed is None else params.seed,
            allow_empty=empty_by_default if params.allow_empty is None else params.allow_empty,
            bad_sequences=(*self._bad_word_ids(tuple(params.bad_words)), *map(tuple, bad_sequences)),
            stop_sequences=tuple(map(tuple, stop_sequences)),
            counting=counting,
            grammar=grammar,
            shown_ids=tuple(token for token in marker_ids if token is not None),
            turn_end_ids=tuple(token for token in turn_end_ids if token < vocab_size),
            thinking_budget=budget,
            branch_points=branch_points,
        )
        if self._limits:
            self._limits.admit(request)
        return request

    def _answer_format(self, params: SamplingParams) -> Part | None:
        asked = format_of(params)
        return None if asked is None else self._format_part(asked)

    def _prompt_ids(
        self,
        prompt: Prompt,
        field: str,
        encode: Callable[[int | None], list[int]],
        keep_last: int | None,
        keep_first: int | None,
    ) -> list[int]:
        """A long text that cannot fit the context is refused without being tokenized whole.

        `encode` takes the number of tokens after which it may stop.
        """
        characters = len(prompt) if isinstance(prompt, str) else 0
        self._check_limit("max_prompt_chars", field, characters)
        if keep_last is not None:
            return encode(None)[-keep_last:]
        if keep_first is not None:
            return encode(None)[:keep_first]
        if characters <= SLICE_CHARS:
            return encode(None)
        ids = encode(self.info.max_model_len)
        self._check_length(field, len(ids), qualifier="at least ")
        return ids

    def _chat_ids(self, chat: Chat, rendered: ChatText, stop_after: int | None = None) -> list[int]:
        checks.text("messages", rendered.text)
        ids = self.control_tokens(chat).encode(rendered, chat.add_special_tokens, stop_after)
        return checks.token_ids("messages", ids, self.info.vocab_size)

    def _token_ids(
        self, prompt: Prompt, field: str, add_special_tokens: bool, stop_after: int | None = None
    ) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(checks.text(field, prompt), add_special_tokens, stop_after)
        return checks.token_ids(field, prompt, self.info.vocab_size)

    def _encode_bad_words(self, words: tuple[str, ...]) -> list[TokenIds]:
        """The tokens of each bad word, as it is and after a space."""
        spellings = (spelling for word in words for spelling in (word, " " + word.lstrip()))
        encoded = (self._token_ids(text, "bad_words", add_special_tokens=False) for text in spellings)
        return [tuple(ids) for ids in encoded if ids]

    def _check_length(self, field: str, length: int, qualifier: str = "") -> None:
        limit = self.info.max_model_len
        if not length:
            raise RequestError(field, "must have at least one token")
        if length >= limit:
            problem = f"has {qualifier}{length} tokens, but the context limit is {limit}, the answer included"
            raise ContextLengthError(field, problem, length, limit)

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
        self.require("generate")
        return self.templates.choose(has_tools=bool(chat.tool_use.shown))


def _checked_format(guard: Guard, asked: Format) -> Part:
    return guard.run(asked.field, format_part, asked)
