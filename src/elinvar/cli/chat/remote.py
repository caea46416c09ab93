"""A chat with a running server, through /v1/chat/completions."""

import asyncio
import time
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from elinvar.cli.chat.session import Message
from elinvar.cli.terminal import describe_ending, note, print_text
from elinvar.tools.openai_client import ServerError, connect
from elinvar.tools.request_fields import request_fields


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    seed: Any = None


class _Usage(msgspec.Struct):
    completion_tokens: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class RemoteModel:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        """Without `model`, each turn asks for the first generator, so that a chat outlives a restart."""
        self._connect = partial(connect, url, model, api_key)
        self.name = asyncio.run(self._find_name())

    def answer(self, messages: list[Message], settings: dict[str, Any], pieces: list[str]) -> str:
        body = request_fields(settings) | {"messages": messages}
        try:
            return asyncio.run(self._stream(body, pieces))
        finally:
            if pieces:
                print(flush=True)

    async def _find_name(self) -> str:
        async with self._connect() as client:
            # A wrong address, key or kind of model should show before the first question.
            _check_task(await client.call("/v1/models"), client.model)
            return f"{client.model} at {client.root}"

    async def _stream(self, body: dict[str, Any], pieces: list[str]) -> str:
        started = time.perf_counter()
        tokens = 0
        last: _Choice | None = None
        async with self._connect() as client:
            body |= {"model": client.model, "stream": True, "stream_options": {"include_usage": True}}
            async with aclosing(client.chunks("/v1/chat/completions", body)) as chunks:
                async for data in chunks:
                    chunk = _checked(data)
                    if chunk.usage:
                        tokens = chunk.usage.completion_tokens
                    for choice in chunk.choices or ():
                        _show(choice.delta or _Delta(), pieces)
                        if choice.finish_reason:
                            last = choice
        if last is None:
            raise ServerError(f"{client.root} ended the stream before the answer's end")
        return describe_ending(tokens, started, last.finish_reason, last.stop_reason, last.seed)


def _check_task(listing: Any, name: str | None) -> None:
    """Other servers' lists do not say what a model is for."""
    match listing:
        case {"data": list(cards)}:
            tasks = {str(card.get("id")): card.get("task") for card in cards if isinstance(card, dict)}
            if tasks.get(str(name)) in ("embed", "rerank"):
                others = [each for each, task in tasks.items() if task == "generate"]
                cure = f"{others[0]} can" if others else "nor can any model of this server"
                raise ServerError(f"{name} is served to {tasks[str(name)]}, and cannot chat; {cure}")


def _checked(data: dict[str, Any]) -> _Chunk:
    try:
        return msgspec.convert(data, _Chunk)
    except msgspec.ValidationError as error:
        raise ServerError(f"the server's answer is not in OpenAI's form: {error}") from error


def _show(delta: _Delta, pieces: list[str]) -> None:
    if thinking := delta.reasoning_content or delta.reasoning:
        note(thinking, end="")
        pieces.append("")
    elif delta.content and pieces and not any(pieces):
        note("")  # The thinking's line ends.
    if delta.content:
        pieces.append(delta.content)
        print_text(delta.content)
