"""A worker: it runs steps while there is work, and sleeps otherwise."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

from elinvar.checkpoint.folder import ModelFolder
from elinvar.checkpoint.locate import locate
from elinvar.engine.engine import Engine, Events
from elinvar.errors import SetupError
from elinvar.model.loading.loader import OnProgress
from elinvar.request.options import EngineOptions
from elinvar.worker import messages
from elinvar.worker.build import build_engine
from elinvar.worker.messages import Command, Report
from elinvar.worker.runner import Runner

_LONGEST_HOLD = 0.25
_BEATS_PER_TIMEOUT = 5
# A step that lasts this many timeouts is stuck, though its process is alive.
_TIMEOUTS_PER_STEP = 30


class Channel(Protocol):
    """The way to the front. It ends the process once the front is gone."""

    def send(self, report: Report) -> None:
        """Any thread may call this."""

    def receive(self, wait: bool) -> list[Command]: ...


def run_worker(
    channel: Channel, load_model: Callable[[ModelFolder, EngineOptions, OnProgress], Runner]
) -> None:
    logging.getLogger("elinvar").addHandler(_ForwardWarnings(channel))
    (load,) = channel.receive(wait=True)
    assert isinstance(load, messages.Load)
    pulse = _Pulse(channel, load.options.worker_timeout)
    try:
        options = load.options
        folder = locate(load.model, options.revision, options.tokenizer)
        engine = build_engine(
            folder,
            options,
            lambda: load_model(folder, options, lambda done: channel.send(messages.Loading(done))),
        )
    except SetupError as error:
        channel.send(messages.Refused(str(error)))
        return
    engine.vocabulary.matchers.prepare()
    # A full collection would otherwise walk every imported module between two tokens.
    gc.freeze()
    channel.send(messages.Ready(engine.info))
    channel.send(messages.Stepped([], engine.stats))
    _serve(channel, engine, pulse)


def _serve(channel: Channel, engine: Engine, pulse: "_Pulse") -> None:
    patient: set[int] = set()  # Requests that are not streamed.
    holdable: set[int] = set()  # Those of them whose first token, which is timed, has gone.
    held: Events = []
    last_sent = 0.0
    while True:
        if not engine.busy:
            pulse.rest()
        commands = channel.receive(wait=not engine.busy)
        pulse.begin_step()
        events: Events = []
        for command in commands:
            if isinstance(command, messages.Submit):
                engine.add(command.request_id, command.request, command.submission, command.sent)
                if not command.streamed:
                    patient.add(command.request_id)
            elif isinstance(command, messages.Cancel):
                events += engine.cancel(command.request_id)
        if engine.busy:
            events += engine.step()

        held += events
        urgent = bool(commands)
        for request_id, event in events:
            urgent |= request_id not in holdable or event.finish_reason is not None
            if event.finish_reason and request_id not in engine:
                patient.discard(request_id)
                holdable.discard(request_id)
            elif request_id in patient:
                holdable.add(request_id)
        if urgent or time.monotonic() - last_sent > _LONGEST_HOLD:
            channel.send(messages.Stepped(held, engine.stats))
            held, last_sent = [], time.monotonic()


class _Pulse:
    """Tells the front that a busy worker is alive, from a thread, since a step may be long."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._channel = channel
        self._timeout = timeout
        self._deadline = float("inf")
        self._busy = threading.Event()
        self._busy.set()
        threading.Thread(target=self._beat, daemon=True).start()

    def begin_step(self) -> None:
        self._deadline = time.monotonic() + _TIMEOUTS_PER_STEP * self._timeout
        if not self._busy.is_set():
            self._busy.set()

    def rest(self) -> None:
        self._busy.clear()

    def _beat(self) -> None:
        while self._busy.wait():
            if time.monotonic() < self._deadline:
                self._channel.send(messages.Alive())
            time.sleep(self._timeout / _BEATS_PER_TIMEOUT)


class _ForwardWarnings(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.WARNING)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(messages.Warned(record.getMessage()))
