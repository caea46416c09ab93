"""The engine's handle on a matcher that lives in a sandbox process."""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from elinvar.sampling.matcher import Order, Progress, Status

_TOKENS_PER_ORDER = 256
_ids = itertools.count()


class GrammarError(Exception):
    """A request's grammar cannot go on. The message is the `stop_reason` of its samples."""


@dataclass(eq=False)
class Home:
    """Stands for one process, as the place of some matchers' states."""

    dropped_ids: list[int] = field(default_factory=list)
    """Of matchers that it may forget."""


class Matcher:
    """One sample's position in its grammar.

    Its state is a function of its tokens, which are kept here. So any process can rebuild it.
    """

    def __init__(self, source: str, request_id: int, ask: Callable[["Matcher"], None]) -> None:
        """It calls `ask` whenever it needs its process."""
        self.request_id = request_id
        self.status = Status()
        """After the tokens that have been accepted."""
        self.mask = b""
        """The tokens that may come after all that have been followed."""
        self.followed: Future[None] = Future()
        """Is done when its process has answered. It may hold a `GrammarError`."""
        self._id = next(_ids)
        self._source = source
        self._ask = ask
        self._tokens = array("i")
        self._ahead: deque[Status] = deque()
        """After each token that has been followed, and not yet accepted."""
        self._answered = 0
        """The tokens whose status has arrived."""
        self._home: Home | None = None
        self._consumed = 0
        """The tokens that its state at home has consumed."""
        self._parent: Matcher | None = None
        """The matcher that it was forked from, until it has a state of its own."""

    def __del__(self) -> None:
        self._leave_home()

    def fork(self) -> "Matcher":
        """A matcher at the same position. This one must follow no more tokens."""
        other = Matcher(self._source, self.request_id, self._ask)
        other.status = self.status
        other.mask = self.mask
        other._tokens = self._tokens[:]
        other._answered = self._answered
        other._parent = self
        return other

    def follow(self, tokens: Sequence[int]) -> Future[None]:
        """Has its process consume tokens. Once that is done, each can be accepted."""
        self._tokens.extend(tokens)
        self.followed = Future()
        self._ask(self)
        return self.followed

    def accept(self) -> None:
        """Moves `status` on by one token."""
        self.status = self._ahead.popleft()

    def order(self, home: Home) -> Order:
        """What to ask of a process."""
        origin, start = self._starting_point(home)
        return Order(self._id, origin, self._tokens[start : start + _TOKENS_PER_ORDER].tolist())

    def record(self, home: Home, progress: Progress) -> bool:
        """Takes the answer to its order. Returns whether all its tokens have been followed."""
        _, start = self._starting_point(home)
        if self._home is not home:
            self._leave_home()
        self._home = home
        self._parent = None
        self._consumed = start + len(progress.statuses) - 1
        self._ahead += progress.statuses[1 + self._answered - start :]
        self._answered = max(self._answered, self._consumed)
        self.mask = progress.mask
        if not self._tokens:
            (self.status,) = progress.statuses
        return self._consumed == len(self._tokens)

    def _starting_point(self, home: Home) -> tuple[str | int | None, int]:
        """An order's origin, and the tokens that the origin has consumed."""
        if self._home is home:
            return None, self._consumed
        if self._parent and self._parent._home is home:
            return self._parent._id, self._parent._consumed
        return self._source, 0

    def _leave_home(self) -> None:
        if self._home:
            self._home.dropped_ids.append(self._id)
