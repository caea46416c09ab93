"""Work that jobs do between steps, in slices: starting samples, replaying tokens, choosing beams."""

import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias

from elinvar.engine.round_robin import RoundRobin
from elinvar.request.events import Event

Task: TypeAlias = Generator[Future[None] | None, None, None]
"""It yields after each slice of work. If it yields a future, it sleeps until that is done, and the
future's exception is raised in it."""

# What the tasks may take of one step, in CPU seconds, and what they may emit, by `event_size`.
_SECONDS_PER_STEP = 0.01
_OUTPUT_PER_STEP = 10_000
# An event takes about as long to handle as this many log-probabilities.
_EVENT_SIZE = 10


def event_size(event: Event) -> int:
    """What an event costs to send and to decode, in log-probabilities."""
    size = _EVENT_SIZE + (len(event.logprob.top) if event.logprob else 0)
    for score in event.prompt_logprobs or ():
        size += 1 + len(score.top)
    return size


class _Turn(NamedTuple):
    group: "TaskGroup"
    task: Task
    error: BaseException | None = None


class Tasks:
    """Runs the tasks of all jobs. Submissions take turns, a slice each."""

    def __init__(self) -> None:
        self.ready: RoundRobin[_Turn] = RoundRobin()
        self.around: Callable[[int], AbstractContextManager[object]] = nullcontext
        """Surrounds each slice, given the id of its request."""
        self.events: list[tuple[int, Event]] = []
        """Those that have yet to be taken, each with the id of its request."""
        self._output = 0

    def run(self) -> None:
        """Does one step's share of the work."""
        deadline = time.thread_time() + _SECONDS_PER_STEP
        self._output = 0
        while self.ready and self._output < _OUTPUT_PER_STEP and time.thread_time() < deadline:
            group, task, error = self.ready.pop()
            with self.around(group.request_id):
                group.resume(task, error)

    def emit(self, request_id: int, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append((request_id, event))
            self._output += event_size(event)

    def take_events(self) -> list[tuple[int, Event]]:
        events = self.events
        self.events = []
        return events


class TaskGroup:
    """One job's tasks, and its way to send events when it has not been called."""

    def __init__(self, tasks: Tasks, request_id: int, submission: int) -> None:
        self._tasks = tasks
        self.request_id = request_id
        self._submission = submission
        self._unfinished: set[Task] = set()

    def start(self, task: Task) -> None:
        """It begins in the next step at the earliest."""
        self._unfinished.add(task)
        self._tasks.ready.push(self._submission, _Turn(self, task))

    def emit(self, events: Iterable[Event]) -> None:
        self._tasks.emit(self.request_id, events)

    def close(self) -> None:
        """Ends its tasks where they are."""
        while self._unfinished:
            self._unfinished.pop().close()

    def resume(self, task: Task, error: BaseException | None) -> None:
        if task not in self._unfinished:
            return
        try:
            awaited = task.throw(error) if error else next(task)
        except StopIteration:
            self._unfinished.remove(task)
            return
        if awaited:
            awaited.add_done_callback(lambda done: self._wake(task, done.exception()))
        else:
            self._wake(task, None)

    def _wake(self, task: Task, error: BaseException | None) -> None:
        # It goes before its submission's other tasks, so that few are half done at a time.
        self._tasks.ready.push(self._submission, _Turn(self, task, error), first=True)
