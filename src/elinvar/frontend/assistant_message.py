"""A reply as the assistant's message of Chat Completions, for that route and for the Python API."""

from dataclasses import replace
from typing import Any

import pydantic_core

from elinvar.frontend.answers import Part
from elinvar.frontend.chat_request import ChatRequest
from elinvar.request.outputs import CompletionOutput, ParsedOutput, RequestOutput
from elinvar.text.chat.reply import Piece, ReplyParser
from elinvar.text.chat.tools import CUSTOM_INPUT


class MessageBuilder:
    """Builds one sample's message: whole, or if `streamed` as a delta for each part."""

    def __init__(self, chat: ChatRequest, streamed: bool = False) -> None:
        self.call_count = 0
        self._chat = chat
        self._streamed = streamed
        self._parser = ReplyParser(chat.reply_spec)
        self._has_begun = False
        self._custom_arguments: list[str] | None = None
        """Those of a custom tool's call, whose text is sent whole when the call ends."""

    def push(self, part: Part) -> dict[str, Any]:
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        message["content"] = ""
        is_cut = part.finish_reason not in (None, "stop")
        for piece in self._parser.push(part.text, part.finish_reason is not None, is_cut):
            if piece.kind != "arguments":
                self._end_custom_call(message)
            if piece.kind == "text":
                message["content"] += piece.text
            elif piece.kind == "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + piece.text
            elif self._custom_arguments is not None:
                self._custom_arguments.append(piece.text)
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), piece, part.seed)
        if part.finish_reason is not None:
            self._end_custom_call(message)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return message

    def _add_to_calls(self, calls: list[dict[str, Any]], piece: Piece, seed: int) -> None:
        if piece.kind == "call":
            call: dict[str, Any] = {"id": self._chat.call_id(seed, self.call_count)}
            if self._chat.reply_spec.tools[piece.text].is_custom:
                calls.append(call | {"type": "custom", "custom": {"name": piece.text, "input": ""}})
                self._custom_arguments = []
            else:
                calls.append(call | {"type": "function", "function": {"name": piece.text, "arguments": ""}})
            self.call_count += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:  # The call began in an earlier delta.
            calls.append({"function": {"arguments": piece.text}})
        if self._streamed:
            calls[-1]["index"] = self.call_count - 1

    def _end_custom_call(self, message: dict[str, Any]) -> None:
        if self._custom_arguments is None:
            return
        text = custom_input("".join(self._custom_arguments))
        self._custom_arguments = None
        calls = message.setdefault("tool_calls", [])
        if calls:
            calls[-1]["custom"]["input"] = text
        else:  # The call began in an earlier delta.
            calls.append({"index": self.call_count - 1, "custom": {"input": text}})


def custom_input(arguments: str) -> str:
    """The text in the arguments of a custom tool's call, which may have been cut off."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_partial="trailing-strings")
    except ValueError:
        return arguments
    return str(parsed.get(CUSTOM_INPUT, ""))


def parse_outputs(chats: list[ChatRequest], outputs: list[RequestOutput]) -> list[RequestOutput]:
    """The outputs, with each sample's thinking and calls parsed into its message."""
    return [
        replace(output, outputs=[_parsed(chat, sample) for sample in output.outputs])
        for chat, output in zip(chats, outputs, strict=True)
    ]


def _parsed(chat: ChatRequest, sample: CompletionOutput) -> ParsedOutput:
    return ParsedOutput(**vars(sample), parsed_message=MessageBuilder(chat).push(sample))
