"""An OpenAI-compatible server with a toy model, and faults to order."""

import asyncio
import json
import random
import time
import zlib
from contextlib import asynccontextmanager

from aiohttp import web

WORDS = ["tide", "rope", "gull", "lamp", "salt", "mist", "keel", "dune", "reef", "mast", "wave", "pier"]
MARKUP = "[bold]\x1b[2J"


def _logprob(context, token):
    return -zlib.crc32(repr((context, token)).encode()) / 2**32


def _tokens(text):
    return [f" {word}" for word in text.split()]


class StandIn:
    def __init__(self, faults):
        self.faults = faults
        self.requests = 0
        self._active = 0
        self._bad_requests = 0
        self._seen = set()

    async def models(self, http):
        return web.json_response({"data": [{"id": MARKUP if "markup" in self.faults else "toy"}]})

    async def answer(self, http):
        self.requests += 1
        chat = "chat" in http.path
        try:
            body = await http.json()
            prompt = body["messages"][0]["content"] if chat else body["prompt"] + ""
            assert body["temperature"] >= 0 and isinstance(body.get("seed", 0), int)
            assert all(isinstance(stop, str) for stop in body.get("stop", ()))
        except (ValueError, LookupError, TypeError, AssertionError):
            self._bad_requests += 1
            return web.Response(status=400)
        if "bare" in self.faults and (chat or {"logprobs", "n", "ignore_eos", "stream_options"} & set(body)):
            return web.Response(status=400, text="unknown field")
        if "dies" in self.faults and self.requests > 30:
            return web.Response(status=503)
        if "stalls" in self.faults and len(prompt) > 5000:
            time.sleep(1)

        context = _tokens(prompt)
        warm = prompt in self._seen
        self._seen.add(prompt)
        cached = len(context) if warm and "no cache" not in self.faults else 0
        usage = {"prompt_tokens": len(context), "prompt_tokens_details": {"cached_tokens": cached}}
        self._active += 1
        try:
            send = self._stream if body.get("stream") else self._whole
            return await send(http, body, context, warm, usage)
        finally:
            self._active -= 1

    async def _whole(self, http, body, context, warm, usage):
        choices = []
        for index in range(body.get("n", 1)):
            *pairs, reason = [item async for item in self._generate(body, context, warm, index)]
            usage["completion_tokens"] = len(pairs)
            if body.get("echo") and "no echo" not in self.faults:
                drift = 1e-7 * ("scoring drifts" in self.faults)
                scored = [(token, _logprob(context[:at], token) + drift) for at, token in enumerate(context)]
                pairs = scored + pairs
            choices.append(self._choice(body, index, pairs, reason))
        return web.json_response({"choices": choices, "usage": usage})

    async def _stream(self, http, body, context, warm, usage):
        response = web.StreamResponse()
        await response.prepare(http)

        async def send(index, pairs, reason):
            chunk = {"choices": [self._choice(body, index, pairs, reason)]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        for index in range(body.get("n", 1)):
            pairs, reason = [], None
            async for item in self._generate(body, context, warm, index):
                if isinstance(item, tuple):
                    pairs.append(item)
                    if not ("drops a chunk" in self.faults and len(pairs) == 40):
                        await send(index, [item], None)
                else:
                    reason = item
            for _ in range(2 if index == 2 and "finishes twice" in self.faults else 1):
                await send(index, [], reason)
        return response

    def _choice(self, body, index, pairs, reason):
        text = "".join(token for token, _ in pairs)
        choice = {"index": index, "finish_reason": reason}
        if "messages" in body:
            choice["delta" if body.get("stream") else "message"] = {"content": text}
            logprobs = {"content": [{"token": token, "logprob": value} for token, value in pairs]}
        else:
            choice["text"] = text
            logprobs = {"tokens": [pair[0] for pair in pairs], "token_logprobs": [pair[1] for pair in pairs]}
        return choice | ({"logprobs": logprobs} if body.get("logprobs") else {})

    async def _generate(self, body, context, warm, index):
        """Yields tokens with their log-probabilities, then the finish reason."""
        faults, context, bad_before = self.faults, list(context), self._bad_requests
        seed = body.get("seed", 0 if "one default seed" in faults else random.random())
        seed = random.random() if "ignores seeds" in faults else 0 if "one seed" in faults else seed
        for position in range(body["max_tokens"]):
            await asyncio.sleep(0.01 if body.get("ignore_eos") or body.get("stream") else 0.002)
            crowded, greedy = self._active > 3, body["temperature"] == 0
            if "fragile" in faults and self._bad_requests > bad_before:
                yield None
                return
            if "empty in a crowd" in faults and crowded and body["max_tokens"] == 16 and greedy:
                yield "stop"
                return
            swerves = position == 30 and greedy and self._swerves(crowded, warm, context)
            token = " " + random.Random(repr((context, greedy or (seed, index)))).choice(WORDS)
            token = " " + (MARKUP if "markup" in faults else "swerve") if swerves else token
            drift = 1e-7 * ("crowd drifts" in faults and crowded)
            yield token, _logprob(context, token) + drift
            context.append(token)
            if "ice" in "".join(context[:3]) and position == 2:
                yield "length" if "always length" in faults else "stop"
                return
        missing = "no reason" in faults and index == 1
        yield None if missing else "stop" if "always stop" in faults else "length"

    def _swerves(self, crowded, warm, context):
        return (
            ("crowd swerves" in self.faults and crowded)
            or ("cache swerves" in self.faults and warm and len(context) > 80)
            or "other weights" in self.faults
        )


def standing_in(*faults):
    stand_in = StandIn(faults)
    return listening(stand_in, dict.fromkeys(["/v1/completions", "/v1/chat/completions"], stand_in.answer))


@asynccontextmanager
async def listening(stand_in, handlers):
    app = web.Application()
    app.router.add_get("/v1/models", stand_in.models)
    for path, handler in handlers.items():
        app.router.add_post(path, handler)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        stand_in.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield stand_in
    finally:
        await runner.cleanup()
