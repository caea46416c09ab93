"""In the sandbox: turns Ollama's bodies into what their routes need."""

import re
from dataclasses import dataclass, replace
from typing import TypeAlias

from elinvar.errors import RequestError
from elinvar.frontend.chat_request import Chat, ChatRequest
from elinvar.frontend.fields import renamed_fields
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.options import EmbedOptions
from elinvar.request.request import Request
from elinvar.sampling import checks
from elinvar.sampling.params import SamplingParams
from elinvar.server.preparation.parsing import Data, parse
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.preparation.structured_output import format_named
from elinvar.server.protocols.ollama.bodies import (
    ChatBody,
    EmbedBody,
    EmbeddingsBody,
    GenerateBody,
    GenerationBody,
    NamingBody,
    RunningBody,
)
from elinvar.server.protocols.ollama.capabilities import can_think
from elinvar.server.protocols.ollama.history import chat_messages
from elinvar.server.protocols.ollama.options import FIELD_NAMES, given_options
from elinvar.server.serializing import Json
from elinvar.text.chat.effort import EFFORTS
from elinvar.text.chat.reply import ReplySpec
from elinvar.text.chat.tools import read_tools

_ONLY_THE_PROMPT = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_MAX_NAME_CHARS = 1024


@dataclass(frozen=True)
class Loading:
    """A request without input."""

    name: str
    """The model's, as the client spells it. Replies repeat it."""
    unloads: bool


@dataclass(frozen=True)
class PreparedAnswer:
    name: str
    chat: ChatRequest
    stream: bool
    returns_context: bool = False


@dataclass(frozen=True)
class PreparedTexts:
    name: str
    batch: PoolingBatch


Prepared: TypeAlias = Loading | PreparedAnswer


def read_chat(served: ServedModel, data: Data) -> Prepared:
    body = parse(served, ChatBody, data)
    body.check(served)
    if not body.messages:
        return _loading(served, body)
    served.expect_stream(body.is_streamed)
    with format_named("format"), renamed_fields(FIELD_NAMES):
        chat = _chat(served, body, chat_messages(served.left_out, body.messages))
        chat = replace(chat, tool_use=read_tools(body.tools, None, None))
        request = served.input_processor.chat(chat, body.sampling_params(served))
    return PreparedAnswer(_name(served, body), request, body.is_streamed)


def read_generate(served: ServedModel, data: Data) -> Prepared:
    body = parse(served, GenerateBody, data)
    body.check(served)
    if body.images:
        raise RequestError("images", "are not supported; this server's models read only text")
    if not body.prompt and not body.suffix:
        return _loading(served, body)
    if body.template and not _ONLY_THE_PROMPT.fullmatch(body.template):
        raise RequestError(
            "template",
            "is not supported, unless it is {{ .Prompt }}; send the finished prompt with raw, or give the "
            "server a Jinja template with --chat-template",
        )
    served.expect_stream(body.is_streamed)
    with format_named("format"), renamed_fields(FIELD_NAMES | {"messages": "prompt"}):
        params = body.sampling_params(served)
        if cause := _why_untemplated(served, body):
            request = ChatRequest(_continuation(served, body, params, cause), ReplySpec())
        else:
            request = _templated(served, body, params)
    returns_context = not body.raw and not body.suffix
    return PreparedAnswer(_name(served, body), request, body.is_streamed, returns_context)


def read_embed(served: ServedModel, data: Data) -> Loading | PreparedTexts:
    body = parse(served, EmbedBody, data)
    # Ollama's clients rely on vectors of length 1.
    return _texts(served, body, "input", EmbedOptions(dimensions=body.dimensions or None, normalize=True))


def read_embeddings(served: ServedModel, data: Data) -> Loading | PreparedTexts:
    return _texts(served, parse(served, EmbeddingsBody, data), "prompt", EmbedOptions())


def read_name(served: ServedModel, data: Data) -> tuple[str | None, bool]:
    """The model that a body names, whether or not it is served, and whether its reply is a stream."""
    body = parse(served, NamingBody, data)
    name = body.model or body.name
    return name and name[:_MAX_NAME_CHARS], body.stream is not False


def _name(served: ServedModel, body: RunningBody) -> str:
    return (body.model or served.name)[:_MAX_NAME_CHARS]


def _loading(served: ServedModel, body: RunningBody) -> Loading:
    return Loading(_name(served, body), body.unloads)


def _texts(
    served: ServedModel, body: RunningBody, field: str, options: EmbedOptions
) -> Loading | PreparedTexts:
    body.check(served)
    given_options(served, body.options)
    texts = getattr(body, field)
    # The Python client sends an empty text when it is given none.
    if texts is None or (texts == "" and body.keep_alive is not None):
        return _loading(served, body)
    if not all(isinstance(text, str) for text in (texts if isinstance(texts, list) else [texts])):
        raise RequestError(field, "must be a string or a list of strings")
    options = replace(
        options,
        truncate="right" if body.truncate else None,
        truncation_hint="set truncate to true to keep its start",
    )
    return PreparedTexts(_name(served, body), served.input_processor.embeddings(texts, options, field))


def _chat(served: ServedModel, body: GenerationBody, messages: list[Json]) -> Chat:
    """As in Ollama, an assistant's text at the end is the start of the reply."""
    last = messages[-1]
    is_begun = last["role"] == "assistant" and "tool_calls" not in last
    if is_begun and not last["content"] and len(messages) > 1:
        # Some clients send the empty message that they are about to fill.
        messages = messages[:-1]
        is_begun = False
    return _with_thinking(served, Chat(messages, continue_final_message=is_begun), body.think)


def _with_thinking(served: ServedModel, chat: Chat, think: object) -> Chat:
    if think is None:
        return chat
    if think is False or think == "none":
        return replace(chat, reasoning_effort="none")
    if think is not True and think not in EFFORTS:
        raise RequestError("think", f"must be true, false, or one of {', '.join(EFFORTS)}")
    if not can_think(served):
        # Clients look for these words, and try again without it.
        raise RequestError("think", f"cannot be obeyed: {served.name!r} does not support thinking")
    if think is True:
        return replace(chat, template_kwargs={"enable_thinking": True})
    return replace(chat, reasoning_effort=str(think))


def _templated(served: ServedModel, body: GenerateBody, params: SamplingParams) -> ChatRequest:
    system = [{"role": "system", "content": body.system}] if body.system else []
    chat = _chat(served, body, [*system, {"role": "user", "content": body.prompt}])
    return served.input_processor.chat(chat, params, history=_history(served, body))


def _history(served: ServedModel, body: GenerateBody) -> list[int]:
    """The tokens of earlier turns."""
    return checks.token_ids("context", body.context or [], served.info.vocab_size)


def _why_untemplated(served: ServedModel, body: GenerateBody) -> str | None:
    """What keeps the prompt out of the chat template, if anything does."""
    for name in ("raw", "suffix", "template"):
        if getattr(body, name):
            return name
    return None if served.input_processor.templates else "a model that has no chat template"


def _continuation(served: ServedModel, body: GenerateBody, params: SamplingParams, cause: str) -> Request:
    """The request that /v1/completions makes of the same prompt."""
    for name in ("system", "think"):
        if getattr(body, name):
            raise RequestError(name, f"cannot be combined with {cause}")
    processor = served.input_processor
    prompt = body.prompt or ""
    if body.suffix:
        if body.context:
            raise RequestError("context", "cannot be combined with suffix")
        return processor.infill(prompt, body.suffix, params, add_special_tokens=True)
    if not body.context:
        return processor.completion(prompt, params, allow_empty=True)
    ids = _history(served, body) + processor.encode(prompt, add_special_tokens=False)
    return processor.completion(ids, params, allow_empty=True)
