"""Runs the rows through the server's readers, many at a time, and writes their results in order."""

import asyncio
import hashlib
import itertools
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from elinvar.errors import RequestError, SetupError, UnavailableError
from elinvar.frontend.progress import progress_bar
from elinvar.request.options import EngineOptions, flag
from elinvar.request.pooling import Task
from elinvar.server.errors import ApiError, as_api_error
from elinvar.server.generation import Generation
from elinvar.server.limits import Limits
from elinvar.server.options import ServerOptions
from elinvar.server.protocols.openai.chat import chat_reply
from elinvar.server.protocols.openai.completions import completion_reply
from elinvar.server.protocols.openai.reading import read_chat, read_completion
from elinvar.server.protocols.openai.replies import Reply
from elinvar.server.serializing import Json, chunks, json_pieces
from elinvar.server.server import Server
from elinvar.server.service import Service
from elinvar.server.warm_up import warm_up
from elinvar.tools.batch.bodies import RowDefaults, given_fields, request_body
from elinvar.tools.batch.pooling import pooled_reply
from elinvar.tools.batch.reading.rows import Row
from elinvar.tools.batch.reading.source import Source
from elinvar.tools.batch.results import Results
from elinvar.tools.batch.survey import Survey, early_survey, survey_input

_log = logging.getLogger(__name__)

# Rows in flight for each running sequence, so that one long answer does not empty the batch.
_WINDOW = 4
_LAZY_FIELDS = {"choices", "data", "results"}


async def run_batch(
    model: str, source: Source, output: Path, options: EngineOptions, limits: Limits, defaults: RowDefaults
) -> Results:
    """Answers the rows that `output` lacks."""
    source.options = replace(source.options, has_adapters=bool(options.lora_modules))
    survey = early_survey(source, defaults, options.task)
    with closing(Server({model: (model, options)}, ServerOptions(), limits, warm_up)) as server:
        await server.start()
        service = server.first
        _check_flags(service.task, source, defaults)
        if service.task != survey.task:
            survey = survey_input(source, defaults, service.task)
        if source.notes:
            _log.warning("%s: %s", source.name, "; ".join(source.notes))
        run = {
            "input": survey.digest,
            "fingerprint": service.fingerprint,
            "flags": _flags_digest(service, source, defaults),
        }
        if adapters := service.engine.catalog.names:
            run["adapters"] = _digest(adapters)
        with closing(Results(output, run)) as results:
            _warn_of_ignored_fields(survey, results)
            await _answer_all(service, source.rows(), survey.rows, results, defaults)
            if survey.raw_prompts and service.model.input_processor.templates:
                _log.warning("Prompts were continued as they are; --chat sends each as a user's message.")
    return results


def _check_flags(task: Task, source: Source, defaults: RowDefaults) -> None:
    """Refuses the flags that are for another kind of model."""
    unsuited: list[str] = []
    if task == "generate":
        unsuited += defaults.pooling
    else:
        unsuited += [*defaults.settings, *(name for name in ("chat", "system") if getattr(defaults, name))]
    if task == "rerank" and "dimensions" in defaults.pooling:
        unsuited.append("dimensions")
    if task != "rerank" and source.options.document_column:
        unsuited.append("document_column")
    if unsuited:
        raise SetupError(f"{flag(unsuited[0])} does not apply to this model, whose task is to {task}")


def _flags_digest(service: Service, source: Source, defaults: RowDefaults) -> str:
    options = service.engine.options
    settings = [
        defaults.seed,
        defaults.settings,
        service.model.info.max_model_len,
        options.allow_empty,
        options.generation_config,
    ]
    # Flags that release 0.1.0 lacked count only if they are given, so that its runs resume.
    later = [defaults.chat, defaults.system, source.options.prompt_column, source.options.id_column]
    if any(later):
        settings.append(later)
    if service.task != "generate":
        settings.append([defaults.pooling, source.options.document_column])
    return _digest(settings)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def _warn_of_ignored_fields(survey: Survey, results: Results) -> None:
    if results.is_from_release and survey.first_misread is not None and survey.first_misread < results.rows:
        _log.warning(
            "The release that began it ignored system, json_schema, regex, choice and grammar, which "
            "further rows obey. To obey them in every row, choose another --output."
        )


async def _answer_all(
    service: Service, rows: Iterator[Row], total: int, results: Results, defaults: RowDefaults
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
                    window.append(asyncio.create_task(_answer(service, row, position, defaults)))
                if not window:
                    return
                results.append(await window.popleft())
                on_progress(results.rows / total)
        finally:
            for task in window:
                task.cancel()
            await asyncio.gather(*window, return_exceptions=True)


async def _answer(service: Service, row: Row, position: int, defaults: RowDefaults) -> Json:
    """One row's result. A bad row gets an error; only a lost engine raises."""
    try:
        if row.error:
            raise row.error
        if service.task == "generate":
            body = await _generated_reply(service, row, position, defaults)
        else:
            body = await pooled_reply(service, row.fields, defaults.pooling)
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
        return {"custom_id": row.custom_id, "response": None, "error": described}
    # What would differ between two runs is pinned.
    body |= {"id": f"batch-{position}", "created": 0}
    for name in body.keys() & _LAZY_FIELDS:
        body[name] = msgspec.Raw(b"".join(chunks(json_pieces(body[name]))))
    return {"custom_id": row.custom_id, "response": {"status_code": 200, "body": body}, "error": None}


async def _generated_reply(service: Service, row: Row, position: int, defaults: RowDefaults) -> Json:
    service = _named_by(row, service)
    reply = await _prepare(service, row, position, defaults)
    generation = Generation(service.subscribe(reply.requests, streamed=False), service.limits)
    await generation.collect()
    body = reply.whole(generation)
    del body["usage"]["prompt_tokens_details"]  # It would differ between two runs.
    return body


def _named_by(row: Row, service: Service) -> Service:
    """Without --lora-modules a row may name any model. With it, a wrong name would hide a typing error."""
    adapters = service.engine.catalog.names
    name = given_fields(row.fields).get("model") if adapters else None
    name = name.strip() if isinstance(name, str) else name
    if name in (None, "") or service.model.names.matching(str(name)):
        return service
    if str(name) not in adapters:
        raise RequestError("model", f"{str(name)[:200]!r} is neither the model nor one of --lora-modules")
    return service.for_adapter(str(name))


async def _prepare(service: Service, row: Row, position: int, defaults: RowDefaults) -> Reply:
    """Turns a row into requests, as the OpenAI route that it names or implies would."""
    processor = service.model.input_processor
    max_tokens = processor.params().max_tokens or processor.info.max_model_len
    data, is_chat = request_body(row.fields, position, defaults, max_tokens)
    if is_chat:
        return chat_reply(service, await service.read(read_chat, data))
    return completion_reply(service, await service.read(read_completion, data))
