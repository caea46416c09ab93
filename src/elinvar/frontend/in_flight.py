"""What the engine's client keeps of each request until it ends."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from elinvar.backend.base import Variant
from elinvar.frontend.blame import CrashRecord
from elinvar.frontend.subscription import Subscription
from elinvar.frontend.supervisor import Replica
from elinvar.request.request import Request


@dataclass(eq=False)
class InFlightRequest:
    """A request that has not ended, with all that is needed to submit it again."""

    id: int
    request: Request
    submission: int
    subscription: Subscription
    position: int
    """Its place among the subscription's requests."""
    streamed: bool
    sent: "dict[int, array[int]]"
    """The tokens of each unfinished sample."""
    variant: Variant
    replica: Replica | None = None
    """None while it waits for a worker."""
    crashes: CrashRecord | None = None
    """None unless it may have caused a crash."""
    cancelled: bool = False


class PendingRequests:
    """The requests that wait for a worker. Submissions take turns, so a small one passes a large one."""

    def __init__(self) -> None:
        self._by_submission: OrderedDict[int, OrderedDict[int, InFlightRequest]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._by_submission)

    def __iter__(self) -> Iterator[InFlightRequest]:
        return (entry for entries in self._by_submission.values() for entry in entries.values())

    def add(self, entry: InFlightRequest) -> None:
        self._by_submission.setdefault(entry.submission, OrderedDict())[entry.id] = entry

    def remove(self, entry: InFlightRequest) -> None:
        entries = self._by_submission[entry.submission]
        del entries[entry.id]
        if not entries:
            del self._by_submission[entry.submission]

    def pop(self) -> InFlightRequest:
        submission, entries = next(iter(self._by_submission.items()))
        self._by_submission.move_to_end(submission)
        entry = next(iter(entries.values()))
        self.remove(entry)
        return entry
