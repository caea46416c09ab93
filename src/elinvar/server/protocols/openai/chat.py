"""POST /v1/chat/completions"""

import asyncio
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from elinvar.errors import RequestError
from elinvar.request.events import Logprob
from elinvar.request.outputs import CompletionOutput
from elinvar.sampling import checks
from elinvar.sampling.params import MAX_ALTERNATIVES, SamplingParams
from elinvar.server.chat import Turn
from elinvar.server.http import Json, read_body
from elinvar.server.protocols.openai.bodies import ChatBody
from elinvar.server.protocols.openai.replies import Reply, token_text
from elinvar.server.service import Service
from elinvar.server.structured_output import format_named
from elinvar.text.chat.reply import Piece, ReplyParser
from elinvar.text.tokenizer import Tokenizer


async def chat(service: Service, http: Request) -> Response:
    body = await read_body(service, http, ChatBody)
    body.check_model(service)
    return await (await asyncio.to_thread(prepare_chat, service, body)).send(http)


def prepare_chat(service: Service, body: ChatBody) -> Reply:
    with format_named(body.format()[0]):
        turn = body.chat(body.messages).resolve(
            service, _params(service, body), partial(body.truncated, service)
        )
    writers = [
        _MessageWriter(service.input_processor.tokenizer, turn, bool(body.stream))
        for _ in range(turn.request.params.n)
    ]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return Reply(service, body, [turn.request], "chatcmpl", kind, writers)


def _params(service: Service, body: ChatBody) -> SamplingParams:
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    max_tokens = getattr(body, limit)
    if max_tokens is not None:
        checks.integer(limit, max_tokens, 1)
    alternatives = checks.integer("top_logprobs", body.top_logprobs or 0, 0, MAX_ALTERNATIVES)
    if alternatives and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    return body.sampling_params(
        service, max_tokens=max_tokens, logprobs=alternatives if body.logprobs else None
    )


class _MessageWriter:
    def __init__(self, tokenizer: Tokenizer, turn: Turn, streamed: bool) -> None:
        self._tokenizer = tokenizer
        self._turn = turn
        self._streamed = streamed
        self._parser = ReplyParser(turn.form)
        self._opening: Json = {"role": "assistant"}
        self._calls = 0

    def write(self, part: CompletionOutput, prompt_logprobs: list[Logprob] | None) -> Json:
        message: Json = self._opening | {"content": ""}
        self._opening = {}
        for piece in self._parser.push(part.text, part.finish_reason is not None):
            if piece.kind in ("call", "arguments"):
                self._add_to_calls(message.setdefault("tool_calls", []), piece, part.seed)
            else:
                field = "content" if piece.kind == "text" else "reasoning_content"
                message[field] = message.get(field, "") + piece.text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs = part.logprobs and {"content": [self._with_alternatives(score) for score in part.logprobs]}
        choice = {"delta" if self._streamed else "message": message, "logprobs": logprobs}
        return (
            choice | {"finish_reason": "tool_calls"}
            if self._calls and part.finish_reason == "stop"
            else choice
        )

    def _add_to_calls(self, calls: list[Json], piece: Piece, seed: int) -> None:
        if piece.kind == "call":
            function = {"name": piece.text, "arguments": ""}
            calls.append(
                {"id": self._turn.call_id(seed, self._calls), "type": "function", "function": function}
            )
            self._calls += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append({"function": {"arguments": piece.text}})
        if self._streamed:
            calls[-1]["index"] = self._calls - 1

    def _with_alternatives(self, score: Logprob) -> Json:
        return self._entry(score.token_id, score.logprob) | {
            "top_logprobs": [self._entry(*top) for top in score.top]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": token_text(self._tokenizer, token), "logprob": logprob, "bytes": data}
