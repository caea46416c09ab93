"""A reply's text, thinking and calls. Ollama gives each call whole, with its arguments as an object."""

from dataclasses import dataclass, field

import msgspec

from elinvar.frontend.answers import Part
from elinvar.frontend.chat_request import ChatRequest
from elinvar.server.serializing import Json, encode
from elinvar.text.chat.reply import ReplyParser


@dataclass
class Delta:
    """What one part of a reply has made certain."""

    text: str = ""
    thinking: str = ""
    calls: list[Json] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking or self.calls)


class DeltaBuilder:
    """Holds each call back until it has ended."""

    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self._parser = ReplyParser(chat.reply_spec)
        self._call_count = 0
        self._tool: str | None = None
        """That of the call which has not ended."""
        self._arguments: list[str] = []

    def push(self, part: Part) -> Delta:
        delta = Delta()
        is_cut = part.finish_reason not in (None, "stop")
        for piece in self._parser.push(part.text, part.finish_reason is not None, is_cut):
            if piece.kind == "arguments":
                self._arguments.append(piece.text)
                continue
            self._end_call(delta, part.seed, is_cut=False)
            if piece.kind == "call":
                self._tool = piece.text
            elif piece.kind == "thinking":
                delta.thinking += piece.text
            else:
                delta.text += piece.text
        if part.finish_reason is not None:
            self._end_call(delta, part.seed, is_cut)
        return delta

    def _end_call(self, delta: Delta, seed: int, is_cut: bool) -> None:
        """Half a call must not be run, so it is left out. One that is malformed becomes text."""
        if self._tool is None:
            return
        written = "".join(self._arguments)
        if (arguments := _as_object(written or ("" if is_cut else "{}"))) is not None:
            function = {"index": self._call_count, "name": self._tool, "arguments": arguments}
            delta.calls.append({"id": self._chat.call_id(seed, self._call_count), "function": function})
            self._call_count += 1
        elif not is_cut:
            delta.text += f'{{"name": {encode(self._tool).decode()}, "arguments": {written}}}'
        self._tool = None
        self._arguments = []


def _as_object(text: str) -> msgspec.Raw | None:
    """A JSON object on one line, with every number as the model wrote it."""
    try:
        compact = msgspec.json.format(text.encode(), indent=-1)
    except (msgspec.DecodeError, RecursionError):
        return None
    return msgspec.Raw(compact) if compact.startswith(b"{") else None
