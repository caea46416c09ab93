"""Runs the rows through the OpenAI layer, many at a time, and writes their results in order."""

import asyncio
import hashlib
import itertools
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from elinvar.errors import RequestError, SetupError, UnavailableError
from elinvar.frontend.client import EngineClient
from elinvar.frontend.progress import progress_bar
from elinvar.request.options import EngineOptions
from elinvar.sampling.seeds import derived_seed
from elinvar.server.errors import ApiError, as_api_error
from elinvar.server.generation import Generation
from elinvar.server.limits import Limits
from elinvar.server.options import ServerOptions
from elinvar.server.protocols.openai.chat import chat_reply
from elinvar.server.protocols.openai.completions import completion_reply
from elinvar.server.protocols.openai.reading import read_chat, read_completion
from elinvar.server.protocols.openai.replies import Reply
from elinvar.server.serializing import Json, chunks, json_pieces
from elinvar.server.service import Service
from elinvar.server.warm_up import warm_up
from elinvar.tools.batch.results import Results
from elinvar.tools.batch.rows import Row, read_rows

# Rows in flight for each running sequence, so that one long answer does not empty the batch.
_WINDOW = 4
_IS_CHAT = {"/v1/completions": False, "/v1/chat/completions": True}


async def run_batch(
    model: str, source: Path, output: Path, options: EngineOptions, limits: Limits, seed: int, defaults: Json
) -> Results:
    """Answers the rows that `output` lacks. `defaults` are fields for the rows that lack them."""
    if output.exists() and source.exists() and output.samefile(source):
        raise SetupError("--output is the input file; choose another")
    with _seekable(source) as file:
        total, input_digest = _count_and_digest(read_rows(file))
        if not total:
            raise SetupError(f"{source} has no rows")
        with closing(Service(EngineClient(model, options), ServerOptions(), limits, warm_up)) as service:
            await service.start()
            info = service.model.info
            settings = [seed, defaults, info.max_model_len, options.allow_empty, options.generation_config]
            run = {
                "input": input_digest,
                "fingerprint": info.fingerprint,
                "flags": hashlib.sha256(msgspec.json.encode(settings, order="sorted")).hexdigest()[:16],
            }
            with closing(Results(output, run)) as results:
                await _answer_all(service, read_rows(file), total, results, seed, defaults)
    return results


def _count_and_digest(rows: Iterator[Row]) -> tuple[int, str]:
    count = 0
    digest = hashlib.sha256()
    for row in rows:
        count += 1
        digest.update(row.canonical() + b"\n")
    return count, digest.hexdigest()[:16]


async def _answer_all(
    service: Service, rows: Iterator[Row], total: int, results: Results, seed: int, defaults: Json
) -> None:
    """Keeps a window of rows in flight, and writes each result once those before it are written."""
    options = service.engine.options
    window_size = _WINDOW * options.max_num_seqs * options.replicas
    window: deque[asyncio.Task[Json]] = deque()
    remaining = itertools.islice(enumerate(rows), results.rows, None)
    with progress_bar("Answering") as on_progress:
        try:
            while True:
                for position, row in itertools.islice(remaining, window_size - len(window)):
                    own_seed = {"seed": derived_seed(seed, position + 1)}
                    window.append(asyncio.create_task(_answer(service, row, position, own_seed | defaults)))
                if not window:
                    return
                results.append(await window.popleft())
                on_progress(results.rows / total)
        finally:
            for task in window:
                task.cancel()
            await asyncio.gather(*window, return_exceptions=True)


async def _answer(service: Service, row: Row, position: int, defaults: Json) -> Json:
    """One row's result. A bad row gets an error; only a lost engine raises."""
    custom_id = None
    try:
        fields = _decode(row)
        custom_id = fields.get("custom_id", fields.get("id"))
        reply = await _prepare(service, fields, defaults)
        generation = Generation(service.engine.submit(reply.requests, streamed=False), service.limits)
        await generation.collect()
    except (RequestError, ApiError) as error:
        if service.engine.failed:
            raise UnavailableError(f"{service.engine.failure}; run again to resume") from None
        failure = as_api_error(error)
        described = {
            "code": failure.status,
            "message": failure.message,
            "param": failure.field,
            "line": row.line,
        }
        return {"custom_id": custom_id, "response": None, "error": described}
    # What would differ between two runs is pinned or left out.
    body: Json = reply.whole(generation) | {"id": f"batch-{position}", "created": 0}
    body["choices"] = msgspec.Raw(b"".join(chunks(json_pieces(body["choices"]))))
    del body["usage"]["prompt_tokens_details"]
    return {"custom_id": custom_id, "response": {"status_code": 200, "body": body}, "error": None}


def _decode(row: Row) -> Json:
    try:
        value = msgspec.json.decode(row.text.encode())
    except UnicodeError:
        raise RequestError("row", "has bytes that are not text; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError("row", f"is not valid JSON: {error}") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict) or not value.keys() & {"prompt", "messages", "body"}:
        raise RequestError("row", "must be a string, or an object with prompt, messages or body")
    return value


async def _prepare(service: Service, fields: Json, defaults: Json) -> Reply:
    """Turns a row into requests, as the OpenAI route that it names or implies would."""
    body: Any = fields.get("body", fields)
    if not isinstance(body, dict):
        raise RequestError("body", "must be an object")
    is_chat = "messages" in body
    if "body" in fields and "url" in fields:
        if not isinstance(fields["url"], str) or fields["url"] not in _IS_CHAT:
            raise RequestError("url", f"must be one of {', '.join(_IS_CHAT)}")
        is_chat = _IS_CHAT[fields["url"]]
    elif "body" not in fields:
        # A plain row is not held to the completions route's 16 tokens.
        processor = service.model.input_processor
        max_tokens = processor.params().max_tokens or processor.info.max_model_len
        defaults = {"max_tokens": max_tokens} | defaults
    given = {
        name: value for name, value in body.items() if value is not None and (name, value) != ("seed", -1)
    }
    data = msgspec.json.encode(defaults | given | {"stream": False, "model": None})
    if is_chat:
        return chat_reply(service, await service.preparer.run(read_chat, data))
    return completion_reply(service, await service.preparer.run(read_completion, data))


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Opens the input. It is read twice, so a pipe is copied to a temporary file."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from error
    with file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(file, spool)
            yield spool
