"""A worker: it runs steps while there is work, and sleeps otherwise."""

import functools
import gc
import logging
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from elinvar.backend.cpu.turns import Turns
from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.engine.base import BaseEngine, Events
from elinvar.engine.tasks import event_size
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress
from elinvar.request.options import EngineOptions
from elinvar.worker import messages
from elinvar.worker.build import build_engine
from elinvar.worker.controls import Controls
from elinvar.worker.drafting import without_lost_head
from elinvar.worker.heartbeat import Heartbeat
from elinvar.worker.inbox import Inbox
from elinvar.worker.messages import Received, Report
from elinvar.worker.runner import LocalRunner, Runner, cpu_backend_of
from elinvar.worker.suspects import Suspects

_LONGEST_HOLD_SECONDS = 0.25
# The frontend decodes a report whole. One with this much, by `event_size`, takes it about a millisecond.
_REPORT_SIZE = 5000


class Channel(Protocol):
    """The way to the frontend. It ends the process once the frontend is gone."""

    def send(self, report: Report) -> None:
        """Sends a report. Any thread may call this."""

    def receive(self, wait: bool) -> list[Received]: ...


def run_worker(
    channel: Channel, load_model: Callable[[ModelFolder, EngineOptions, OnProgress], Runner] | None = None
) -> None:
    """Loads the model that the first command names, and serves it until the process ends.

    Without `load_model`, it is loaded whole in this process.
    """
    logging.getLogger("elinvar").addHandler(_ForwardWarnings(channel))
    (load,) = channel.receive(wait=True)
    assert isinstance(load, messages.Load)
    heartbeat = Heartbeat(channel.send, load.options.worker_timeout)
    options = load.options
    load_model = load_model or functools.partial(LocalRunner, seat=load.seat)

    def runner() -> Runner:
        return load_model(folder, options, lambda done: channel.send(messages.Loading(done)))

    try:
        folder = locate(load.model, options.revision, options.tokenizer)
        if load.is_update:
            options = without_lost_head(folder, options)
        engine, variants = build_engine(folder, options, runner)
    except SetupError as error:
        channel.send(messages.Refused(str(error)))
        return
    backend = cpu_backend_of(variants.runner)
    turns = backend.turns if backend else None
    if turns:
        engine.clock = heartbeat.clock = turns.clock
    engine.prepare()
    # A full collection would otherwise walk every imported module between two tokens.
    gc.freeze()
    channel.send(messages.Ready(engine.info, backend.memory_bytes if backend else 0))
    channel.send(messages.Stepped([], engine.stats))
    _serve(channel, engine, Controls(engine, variants, channel.send, heartbeat.beating), heartbeat, turns)


def _serve(
    channel: Channel, engine: BaseEngine, controls: Controls, heartbeat: Heartbeat, turns: Turns | None
) -> None:
    inbox = Inbox()
    outbox = _Outbox(channel, engine, inbox)
    suspects = Suspects(engine, channel.send)
    while True:
        is_idle = (controls.is_paused or not engine.busy) and not inbox
        if is_idle:
            heartbeat.rest()
        for received in channel.receive(wait=is_idle):
            if isinstance(received, messages.Control):
                controls.handle(received)
            else:
                inbox.put(received)
        heartbeat.begin_step()
        has_commands = bool(inbox)
        events: Events = []
        for command in inbox.take():
            if isinstance(command, messages.Cancel):
                events += engine.cancel(command.request_id)
                continue
            with suspects.adding(command.request_id, command.isolated_tokens):
                request = messages.decode_request(command)
                engine.add(command.request_id, request, command.submission, command.sent, command.variant)
            if not command.streamed:
                outbox.unstreamed.add(command.request_id)
        if engine.busy and not controls.is_paused:
            events += engine.step(suspects.split)
        if turns:
            turns.end_step(has_more=(engine.busy and not controls.is_paused) or bool(inbox))
        suspects.observe(events)
        outbox.put(events, urgent=has_commands or controls.is_paused)


class _Outbox:
    """Sends events to the frontend. Those that nobody waits for are held briefly, and sent together."""

    def __init__(self, channel: Channel, engine: BaseEngine, inbox: Inbox) -> None:
        self.unstreamed: set[int] = set()
        """The ids of requests that are not streamed."""
        self._holdable: set[int] = set()
        """Those of them whose first token, which is timed, has gone."""
        self._channel = channel
        self._engine = engine
        self._inbox = inbox
        self._held: Events = []
        self._held_size = 0
        self._last_sent = 0.0

    def put(self, events: Events, urgent: bool) -> None:
        for request_id, event in events:
            if self._held_size >= _REPORT_SIZE:
                self._send()
            self._held.append((request_id, event))
            self._held_size += event_size(event)
            if request_id not in self._holdable or event.finish_reason:
                urgent = True
            if event.finish_reason and request_id not in self._engine:
                self.unstreamed.discard(request_id)
                self._holdable.discard(request_id)
            elif request_id in self.unstreamed:
                self._holdable.add(request_id)
        if urgent or time.monotonic() - self._last_sent > _LONGEST_HOLD_SECONDS:
            self._send()

    def _send(self) -> None:
        stats = self._engine.stats
        stats = replace(stats, waiting=stats.waiting + self._inbox.samples)
        self._channel.send(messages.Stepped(self._held, stats))
        self._held = []
        self._held_size = 0
        self._last_sent = time.monotonic()


class _ForwardWarnings(logging.Handler):
    """Sends the worker's warnings to the frontend's log."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.WARNING)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(messages.Warned(record.getMessage()))
