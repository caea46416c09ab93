"""The unit that is given a grammar process."""

from collections import deque
from typing import TypeAlias

from elinvar.engine.grammars.matcher import GrammarError, Matcher
from elinvar.request.events import GRAMMAR_FAILED

_MAX_OVERRUN_SECONDS = 3

Turns: TypeAlias = "dict[Tenant, None]"
"""The tenants that may have a matcher asking, in the order in which they are served."""


class Tenant:
    """The requests of one submission that have the same grammar."""

    def __init__(self, source: str, submission: int, turns: Turns) -> None:
        self.source = source
        self.submission = submission
        self.request_ids: set[int] = set()
        self.asking: deque[Matcher] = deque()
        self.goes_alone = False
        """It was in a call that failed, so each of its requests gets calls of its own."""
        self.is_slow = False
        """One of its tokens took long, so it moves to a process of its own if one is free."""
        self.needs_privacy = False
        """It runs only in a process of its own."""
        self.losses = 0
        """Its processes in a row that were ended from outside."""
        self.causes: dict[int, str] = {}
        """Why each of its failed requests failed."""
        self._overruns: dict[int, float] = {}
        self._turns = turns

    def ask(self, matcher: Matcher, first: bool = False) -> None:
        if first:
            self.asking.appendleft(matcher)
        else:
            self.asking.append(matcher)
        self._turns[self] = None

    def charge(self, request_id: int, overrun: float) -> None:
        """Fails a request whose tokens keep taking too long. A quick token's overrun is negative."""
        if request_id not in self.request_ids:
            return
        total = max(0, self._overruns.get(request_id, 0) + overrun)
        self._overruns[request_id] = total
        if total > _MAX_OVERRUN_SECONDS:
            self.causes[request_id] = f"{GRAMMAR_FAILED}it is too slow to follow; it may be ambiguous"

    def forget(self, request_id: int) -> None:
        self.request_ids.remove(request_id)
        self.causes.pop(request_id, None)
        self._overruns.pop(request_id, None)
        self.asking = deque(matcher for matcher in self.asking if matcher.request_id != request_id)

    def end_turn(self) -> None:
        self._turns.pop(self, None)
        if self.asking:
            self._turns[self] = None

    def fail_asking(self, cause: str) -> None:
        self.causes |= dict.fromkeys((matcher.request_id for matcher in self.asking), cause)

    def refuse_failed(self) -> None:
        """Gives the matchers of failed requests their errors."""
        for _ in range(len(self.asking)):
            matcher = self.asking.popleft()
            if cause := self.causes.get(matcher.request_id):
                matcher.followed.set_exception(GrammarError(cause))
            else:
                self.asking.append(matcher)
