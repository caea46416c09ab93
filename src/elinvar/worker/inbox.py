"""The commands that a worker has received, and has yet to give to its engine."""

import time
from collections.abc import Iterator

from elinvar.engine.round_robin import RoundRobin
from elinvar.worker.messages import Cancel, Received, ReceivedSubmit, Submit

# The CPU time that decoding, starting and cancelling requests may take between two steps.
_SECONDS_PER_STEP = 0.01


class Inbox:
    """Submissions take turns, so a small one does not wait for a large one that came before it."""

    def __init__(self) -> None:
        self.samples = 0
        """Of the requests that are waiting here."""
        self._submits: dict[int, ReceivedSubmit] = {}
        self._turns: RoundRobin[int | Cancel] = RoundRobin()
        """A lane of request ids for each submission, and one for cancellations."""

    def __bool__(self) -> bool:
        return bool(self._turns)

    def put(self, command: Received) -> None:
        if isinstance(command, Submit):
            self._submits[command.request_id] = command
            self.samples += len(command.packed_sent)
            self._turns.push(command.submission, command.request_id)
        elif isinstance(command, Cancel):
            self._turns.push(None, command)

    def take(self) -> Iterator[ReceivedSubmit | Cancel]:
        """Commands, until handling them has used one step's time. A request precedes its cancellation."""
        deadline = time.thread_time() + _SECONDS_PER_STEP
        while self._turns and time.thread_time() < deadline:
            turn = self._turns.pop()
            request_id = turn.request_id if isinstance(turn, Cancel) else turn
            if submit := self._submits.pop(request_id, None):
                self.samples -= len(submit.packed_sent)
                yield submit
            if isinstance(turn, Cancel):
                yield turn
