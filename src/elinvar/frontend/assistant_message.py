"""A reply as the assistant's message of Chat Completions, for that route and for the Python API."""

from dataclasses import replace
from typing import Any

from elinvar.frontend.answers import Part
from elinvar.frontend.chat_request import ChatRequest
from elinvar.request.outputs import CompletionOutput, ParsedOutput, RequestOutput
from elinvar.text.chat.reply import Piece, ReplyParser


class MessageBuilder:
    """Builds one sample's message: whole, or if `streamed` as a delta for each part."""

    def __init__(self, chat: ChatRequest, streamed: bool = False) -> None:
        self.call_count = 0
        self._chat = chat
        self._streamed = streamed
        self._parser = ReplyParser(chat.reply_spec)
        self._has_begun = False

    def push(self, part: Part) -> dict[str, Any]:
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        message["content"] = ""
        for piece in self._parser.push(part.text, is_last=part.finish_reason is not None):
            if piece.kind == "text":
                message["content"] += piece.text
            elif piece.kind == "thinking":
                message["reasoning_content"] = message.get("reasoning_content", "") + piece.text
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), piece, part.seed)
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return message

    def _add_to_calls(self, calls: list[dict[str, Any]], piece: Piece, seed: int) -> None:
        if piece.kind == "call":
            call_id = self._chat.call_id(seed, self.call_count)
            calls.append(
                {"id": call_id, "type": "function", "function": {"name": piece.text, "arguments": ""}}
            )
            self.call_count += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:  # The call began in an earlier delta.
            calls.append({"function": {"arguments": piece.text}})
        if self._streamed:
            calls[-1]["index"] = self.call_count - 1


def parse_outputs(chats: list[ChatRequest], outputs: list[RequestOutput]) -> list[RequestOutput]:
    """The outputs, with each sample's thinking and calls parsed into its message."""
    return [
        replace(output, outputs=[_parsed(chat, sample) for sample in output.outputs])
        for chat, output in zip(chats, outputs, strict=True)
    ]


def _parsed(chat: ChatRequest, sample: CompletionOutput) -> ParsedOutput:
    return ParsedOutput(**vars(sample), parsed_message=MessageBuilder(chat).push(sample))
