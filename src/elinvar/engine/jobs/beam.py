"""One beam of a search: its answer so far, and its likeliest next tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elinvar.backend.base import Floats, Ids
from elinvar.engine.jobs.sample_state import SampleState
from elinvar.engine.sequence import Sequence
from elinvar.request.events import Event


class Ranking(NamedTuple):
    """Tokens with their log-probabilities, best first. A list of pairs would be ten times as large."""

    tokens: Ids
    logprobs: Floats

    @classmethod
    def of(cls, pairs: list[tuple[int, float]]) -> "Ranking":
        tokens = np.array([token for token, _ in pairs], np.int32)
        return cls(tokens, np.array([logprob for _, logprob in pairs], np.float32))

    def pairs(self) -> list[tuple[int, float]]:
        return list(zip(self.tokens.tolist(), self.logprobs.tolist(), strict=True))

    def without(self, forbidden: Ids) -> "Ranking":
        allowed = np.isin(self.tokens, forbidden, invert=True)
        return Ranking(self.tokens[allowed], self.logprobs[allowed])


_EMPTY = Ranking.of([])


class Path(NamedTuple):
    """A beam's last token, and the path before it, which other beams share."""

    event: Event
    """Its `logprob` is added when it is sent."""
    logprob: float
    top: Ranking
    before: "Path | None"

    def from_start(self) -> list["Path"]:
        paths = []
        path: Path | None = self
        while path:
            paths.append(path)
            path = path.before
        return paths[::-1]


class Candidate(NamedTuple):
    score: float
    parent: "Beam"
    token: int | None
    """None stands for the tokens that its parent has not read yet. None of them has a higher score."""
    logprob: float


@dataclass(eq=False)
class Beam:
    sequence: Sequence
    state: SampleState
    score: float
    """The sum of its tokens' log-probabilities."""
    path: Path | None
    depth: int
    """How many of its likeliest next tokens it reads."""
    top: Ranking = _EMPTY
    """The first of them, as many as the request's `logprobs` report."""
    _allowed: Ranking = _EMPTY
    _unread_below: float | None = None

    def read(self, continuations: list[tuple[int, float]], may_have_more: bool) -> None:
        """Takes its likeliest next tokens with their log-probabilities, best first."""
        if self.state.top_logprobs:
            self.top = Ranking.of(continuations[: self.state.top_logprobs])
        self._allowed = Ranking.of(continuations)
        self._unread_below = float(self._allowed.logprobs[-1]) if may_have_more else None
        if len(self.state.forbidden):
            self._allowed = self._allowed.without(self.state.forbidden)

    def candidates(self) -> Iterator[Candidate]:
        """Its continuations, best first. After one without a token it must read deeper, and then goes on."""
        given = 0
        while given < len(self._allowed.tokens) or self._unread_below is not None:
            if given < len(self._allowed.tokens):
                logprob = float(self._allowed.logprobs[given])
                yield Candidate(self.score + logprob, self, int(self._allowed.tokens[given]), logprob)
                given += 1
            elif self._unread_below is not None:
                yield Candidate(self.score + self._unread_below, self, None, self._unread_below)
