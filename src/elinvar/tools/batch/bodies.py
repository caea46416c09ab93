"""Turns a row into the body of a request to an OpenAI route."""

import json
from dataclasses import dataclass, field
from typing import Any

from elinvar.errors import RequestError
from elinvar.sampling.seeds import derived_seed
from elinvar.server.serializing import Json
from elinvar.tools.request_fields import FORMAT_FIELDS, request_fields

_IS_CHAT = {"/v1/completions": False, "/v1/chat/completions": True}
_SYNONYMS = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


@dataclass(frozen=True)
class RowDefaults:
    """What the flags give to the rows that lack it."""

    seed: int
    """Each row's is derived from this and its position."""
    settings: Json
    chat: bool = False
    """Whether a prompt is a user's message."""
    system: str | None = None
    pooling: Json = field(default_factory=dict)
    """The request fields for an embedder or a reranker."""

    @property
    def is_for_generation(self) -> bool:
        return bool(self.settings or self.chat or self.system)


def is_raw(fields: Json, defaults: RowDefaults) -> bool:
    """Whether a plain row's prompt is continued, and not answered through the chat template."""
    if "body" in fields or "messages" in fields or _is_conversation(fields.get("prompt")):
        return False
    return not (defaults.chat or defaults.system or fields.get("system"))


def request_body(fields: Json, position: int, defaults: RowDefaults, max_tokens: int) -> tuple[bytes, bool]:
    """A row's body, and whether it is a chat's. `max_tokens` is for a plain row that has none."""
    given = given_fields(fields)
    if given.get("seed") == -1:
        del given["seed"]
    if not isinstance(given.get("choice", []), list):
        del given["choice"]  # It is a data set's label, not a list of allowed answers.
    settings = {"seed": derived_seed(defaults.seed, position + 1)} | defaults.settings
    if "body" not in fields:
        # A plain row is not held to the completions route's 16 tokens.
        settings = {"max_tokens": max_tokens} | settings
        given = request_fields(given)

    system = given.pop("system", None) or fields.get("system")
    is_chat = _is_chat(fields, given, bool(system), defaults)
    if is_chat:
        given["messages"] = _messages(given, system, defaults)
    elif system:
        raise RequestError("system", "needs the url /v1/chat/completions")
    whole = request_fields(_not_overruled(settings, given)) | given
    return encoded_body(whole | {"stream": False}), is_chat


def given_fields(fields: Json) -> Json:
    """Those of a row's body, or of a plain row, that have a value."""
    body: Any = fields.get("body", fields)
    if not isinstance(body, dict):
        raise RequestError("body", "must be an object")
    return {name: value for name, value in body.items() if value is not None}


def encoded_body(body: Json) -> bytes:
    """Its JSON. Whichever model it names, the one that runs answers."""
    try:
        # NaN stays NaN, so that a setting refuses it, and an unused column does not.
        return json.dumps(body | {"model": None}, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeError:
        raise RequestError("row", "has a lone surrogate, so it is not text") from None
    except RecursionError:
        raise RequestError("row", "is nested too deeply") from None


def _is_chat(fields: Json, given: Json, has_system: bool, defaults: RowDefaults) -> bool:
    if "body" in fields and "url" in fields:
        if not isinstance(fields["url"], str) or fields["url"] not in _IS_CHAT:
            raise RequestError("url", f"must be one of {', '.join(_IS_CHAT)} for this model")
        return _IS_CHAT[fields["url"]]
    return has_system or not is_raw(given, defaults)


def _messages(given: Json, system: object, defaults: RowDefaults) -> object:
    """A chat's messages. They take the place of the prompt in `given`."""
    prompt = given.pop("prompt", None)
    messages = given.get("messages", prompt if _is_conversation(prompt) else None)
    if messages is None:
        if not isinstance(prompt, str) or not prompt:
            raise RequestError("prompt", "must be a non-empty string, to be sent as a message")
        messages = [{"role": "user", "content": prompt}]
    if system and not isinstance(system, str | list):
        raise RequestError("system", f"must be a string, not {str(system)[:40]}")
    match messages:
        case [{"role": "system" | "developer"}, *_] if not system:
            return messages
        case list() if system or defaults.system:
            return [{"role": "system", "content": system or defaults.system}, *messages]
    return messages


def _is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def _not_overruled(settings: Json, given: Json) -> Json:
    """The flags' settings, less those that a row gives under another name."""
    overruled = {name for synonym, name in _SYNONYMS.items() if synonym in given}
    if any(given.get(name) for name in FORMAT_FIELDS):
        overruled |= FORMAT_FIELDS
    return {name: value for name, value in settings.items() if name not in overruled}
