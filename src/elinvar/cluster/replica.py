"""A worker as a Ray actor, and the frontend's handle on it."""

import asyncio
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ray.exceptions import RayError

from elinvar.checkpoint.folder import ModelFolder
from elinvar.cluster.group import Group
from elinvar.cluster.sharded import ShardedRunner
from elinvar.model.loading.loader import OnProgress
from elinvar.request.options import EngineOptions
from elinvar.worker import messages
from elinvar.worker.launcher import MAX_UNREAD_BYTES, Exit
from elinvar.worker.loop import run_worker
from elinvar.worker.messages import Command, Received, Report
from elinvar.worker.runner import LocalRunner, Runner

_T = TypeVar("_T")

# Ray does not tell a fault from a kill, or from the loss of a node.
_LOST = Exit("or one of its shards was lost", is_fault=False)


class RayWorker:
    """A `Worker` on Ray. One call is in flight each way, so messages keep their order."""

    may_be_stopped = True

    def __init__(
        self,
        load: messages.Load,
        neighbours: int,
        on_report: Callable[[Report], None],
        on_exit: Callable[[Exit], None],
    ) -> None:
        self._group = Group(load, neighbours)
        self._on_report = on_report
        self._on_exit = on_exit
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._undelivered_bytes = 0
        self._pumps: list[asyncio.Task[None]] = []

    @property
    def is_congested(self) -> bool:
        return self._undelivered_bytes >= MAX_UNREAD_BYTES

    async def connect(self) -> None:
        await asyncio.to_thread(self._group.wait)
        actor = self._group.start(Replica, 0, self._group, holds_weights=self._group.load.options.shards == 1)
        self._pumps = [asyncio.create_task(pump(actor)) for pump in (self._deliver, self._collect)]

    def send(self, command: Command) -> None:
        frame = messages.frame(command)
        self._undelivered_bytes += len(frame)
        self._outbox.put_nowait(frame)

    def kill(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        self._group.remove()

    async def wait(self) -> None:
        """Returns at once: Ray itself makes a new placement group wait for its resources."""

    async def _deliver(self, actor: Any) -> None:
        try:
            while True:
                frames = [await self._outbox.get()]
                frames += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
                await actor.deliver.remote(b"".join(frames))
                self._undelivered_bytes -= sum(map(len, frames))
        except RayError:
            self._on_exit(_LOST)

    async def _collect(self, actor: Any) -> None:
        unframer = messages.Unframer[Report](Report)
        try:
            while True:
                for report in unframer.feed(await actor.collect.remote()):
                    self._on_report(report)
        except RayError:
            self._on_exit(_LOST)


class Replica:
    """The actor that runs a worker's loop, in a thread. It is also that worker's `Channel`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unframer = messages.Unframer[Received](Received)
        self._commands: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._reports: queue.Queue[bytes] = queue.Queue()
        self._collected: list[bytes] = []
        threading.Thread(target=self._work, daemon=True).start()

    def deliver(self, frames: bytes) -> None:
        for command in self._unframer.feed(frames):
            self._commands.put(command)

    def collect(self) -> bytes:
        """The next reports. Each call also confirms that those of the call before have arrived."""
        for _ in self._collected:
            self._reports.task_done()
        self._collected = _drain(self._reports, wait=True)
        return b"".join(self._collected)

    def send(self, report: Report) -> None:
        self._reports.put(messages.frame(report))
        if isinstance(report, messages.Working):
            # It is the evidence for a crash that may follow, so it must arrive first.
            self._reports.join()

    def receive(self, wait: bool) -> list[Received]:
        return _drain(self._commands, wait)

    def _work(self) -> None:
        try:
            run_worker(self, self._load_model)
        except BaseException:
            logging.getLogger("worker").exception("The worker failed")
            os._exit(1)

    def _load_model(self, folder: ModelFolder, options: EngineOptions, on_progress: OnProgress) -> Runner:
        if options.shards == 1:
            return LocalRunner(folder, options, on_progress, neighbours=self._group.neighbours)
        runner = ShardedRunner(self._group)
        # Even while idle: the frontend must learn that this replica can no longer serve.
        threading.Thread(target=_exit_with, args=[runner], daemon=True).start()
        return runner


def _exit_with(runner: ShardedRunner) -> None:
    runner.wait_for_a_loss()
    os._exit(1)


def _drain(source: "queue.SimpleQueue[_T] | queue.Queue[_T]", wait: bool) -> list[_T]:
    """Takes all that is in a queue. With `wait`, that is at least one item."""
    items = [source.get()] if wait else []
    while not source.empty():
        items.append(source.get())
    return items
