"""In the sandbox: turns the bodies of completions, chats and tokenizing into what their routes need."""

import sys
from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import ChatRequest
from elinvar.frontend.inputs import Prompt
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_TOP_LOGPROBS, SamplingParams
from elinvar.server.preparation.parsing import Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named
from elinvar.server.protocols.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    StreamOptions,
    TokenizeBody,
)
from elinvar.server.serializing import scalars
from elinvar.text.detokenizer import Detokenizer, decode

_DEFAULT_MAX_TOKENS = 16


@dataclass(frozen=True)
class ReplyOptions:
    """What a body asks of its reply's envelope."""

    stream: bool
    final_usage: bool
    continuous_usage: bool
    token_ids: bool
    tokens_as_ids: bool
    prompt_logprobs: bool

    @classmethod
    def of(cls, body: GenerationBody) -> "ReplyOptions":
        usage = body.stream_options or StreamOptions()
        return cls(
            stream=bool(body.stream),
            final_usage=bool(usage.include_usage),
            continuous_usage=bool(usage.continuous_usage_stats),
            token_ids=bool(body.return_token_ids),
            tokens_as_ids=bool(body.return_tokens_as_token_ids),
            prompt_logprobs=body.prompt_logprobs is not None,
        )


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: "array[int]"
    """Where each of the prompt's tokens starts, if log-probabilities are wanted."""


@dataclass(frozen=True)
class PreparedCompletion:
    requests: list[Request]
    echoes: list[Echo | None]
    options: ReplyOptions


@dataclass(frozen=True)
class PreparedChat:
    chat: ChatRequest
    options: ReplyOptions
    shows_thinking: bool
    prompt_text: str | None


def read_chat(served: ServedModel, data: Data) -> PreparedChat:
    body = parse(served, ChatBody, data)
    served.check_name(body.model)
    served.expect_stream(body.stream)
    format_field, _ = body.structured_output()
    with format_named(format_field):
        asked = body.to_chat(served, body.messages)
        chat = served.input_processor.chat(asked, _chat_params(served, body), **body.truncation(served))
    prompt_text = None
    if body.return_prompt_text:
        prompt_text = served.input_processor.render(asked)
        served.spend(sys.getsizeof(prompt_text))
    return PreparedChat(chat, ReplyOptions.of(body), body.include_reasoning is not False, prompt_text)


def read_completion(served: ServedModel, data: Data) -> PreparedCompletion:
    body = parse(served, CompletionBody, data)
    served.check_name(body.model)
    served.expect_stream(body.stream)
    format_field, _ = body.structured_output()
    with format_named(format_field):
        params = _completion_params(served, body)
        prompts = _as_batch(body.prompt)
        served.check_batch("prompt", len(prompts), len(prompts) * max(params.n, params.beam_width))
        requests = [_completion(served, body, prompt, params) for prompt in prompts]
    echoes = [
        _echo(served, body, prompt, request) if body.echo else None
        for prompt, request in zip(prompts, requests, strict=True)
    ]
    return PreparedCompletion(requests, echoes, ReplyOptions.of(body))


def tokenize(served: ServedModel, data: Data) -> bytearray:
    body = parse(served, TokenizeBody, data)
    served.check_name(body.model)
    body.refuse_unsupported()
    if body.messages is not None:
        ids = served.input_processor.encode_chat(body.to_chat(served, body.messages))
    elif body.prompt is None:
        raise RequestError("prompt", "is required, unless messages are given")
    elif body.prompt:
        ids = served.input_processor.encode(body.prompt, "prompt", body.add_special_tokens is not False)
    else:
        ids = []
    pieces = scalars(map(served.tokenizer.piece, ids), len(ids)) if body.return_token_strs else None
    return served.write_reply(
        {"count": len(ids), "max_model_len": served.info.max_model_len, "tokens": ids, "token_strs": pieces}
    )


def detokenize(served: ServedModel, data: Data) -> bytearray:
    body = parse(served, DetokenizeBody, data)
    served.check_name(body.model)
    ids = checks.token_ids("tokens", body.tokens, served.info.vocab_size)
    return served.write_reply({"prompt": decode(served.tokenizer, ids)})


def _chat_params(served: ServedModel, body: ChatBody) -> SamplingParams:
    max_tokens = body.token_limit(served, least=1)
    name, count = body.under_any_name("top_logprobs", "n_probs")
    top_logprobs = checks.integer(name, count or 0, 0, MAX_TOP_LOGPROBS)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    logprobs = top_logprobs if body.logprobs or top_logprobs else None
    return body.sampling_params(served, max_tokens=max_tokens, logprobs=logprobs)


def _completion_params(served: ServedModel, body: CompletionBody) -> SamplingParams:
    may_only_score = body.echo or body.prompt_logprobs is not None
    max_tokens = body.token_limit(served, least=0 if may_only_score else 1)
    if max_tokens is None:
        max_tokens = served.input_processor.params().max_tokens or _DEFAULT_MAX_TOKENS
    logprobs = (body.n_probs or None) if body.logprobs is None else body.logprobs
    if isinstance(logprobs, bool):  # As a chat has it.
        logprobs = 1 if logprobs else None
    prompt_logprobs = logprobs if body.echo and logprobs is not None else body.prompt_logprobs
    return body.sampling_params(
        served, max_tokens=max_tokens, logprobs=logprobs, prompt_logprobs=prompt_logprobs
    )


def _completion(served: ServedModel, body: CompletionBody, prompt: Prompt, params: SamplingParams) -> Request:
    add_special_tokens = body.add_special_tokens is not False
    if not body.suffix:
        return served.input_processor.completion(
            prompt, params, add_special_tokens=add_special_tokens, allow_empty=True, **body.truncation(served)
        )
    for other in ("echo", "truncate_prompt_tokens"):
        if getattr(body, other):
            raise RequestError("suffix", f"cannot be combined with {other}")
    return served.input_processor.infill(prompt, body.suffix, params, add_special_tokens)


def _echo(served: ServedModel, body: CompletionBody, prompt: Prompt, request: Request) -> Echo:
    text = _echo_text(served, body, prompt, request)
    offsets = array("q")
    if request.params.logprobs is not None:
        # They count back from the end, since the tokenizer may have added a first token.
        detokenizer = Detokenizer(served.tokenizer, skip_special_tokens=False)
        starts = list(accumulate((len(detokenizer.push(token)) for token in request.prompt), initial=0))
        added = max(0, starts.pop() - len(text))
        offsets.extend(max(0, start - added) for start in starts)
    served.spend(sys.getsizeof(text) + sys.getsizeof(offsets))
    return Echo(text, offsets)


def _echo_text(served: ServedModel, body: CompletionBody, prompt: Prompt, request: Request) -> str:
    """The prompt as it was sent, if it was a text and is whole. Otherwise, its tokens' text."""
    if isinstance(prompt, str):
        if len(request.prompt) not in body.truncation(served).values():
            return prompt
        whole = served.input_processor.encode(prompt, add_special_tokens=body.add_special_tokens is not False)
        if len(whole) == len(request.prompt):
            return prompt
    return decode(served.tokenizer, request.prompt)


def _as_batch(prompt: object) -> list[Any]:
    if not isinstance(prompt, str | list):
        raise RequestError("prompt", "must be a string, a list of token ids, or a list of either")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return prompt
    return [prompt]
