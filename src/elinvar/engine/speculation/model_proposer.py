"""Decides how far a drafter guesses: as long as the next guess is expected to save more than it costs."""

import time
from collections.abc import Callable

from elinvar.engine.scheduling.batch import Batch
from elinvar.engine.scheduling.pacer import MIN_SLICE, TARGET_PAUSE
from elinvar.engine.sequence import Sequence
from elinvar.engine.speculation.drafter import MAX_READ, Drafter
from elinvar.engine.speculation.estimates import Acceptance, Average, StepTime

# Where drafting does not pay, this share of the time still goes into finding out whether it has begun to.
_PROBING_SHARE = 0.01
_MAX_PROBING_SECONDS = 1.0
# An answer is expected to go on for this many tokens, or for as many again as it has.
_EXPECTED_TOKENS = 256
# Before it is measured, reading a token is taken to cost this share of a guess.
_FIRST_READ_SHARE = 0.1


class ModelProposer:
    """A `Proposer`. Its measurements decide only how fast an answer comes, never which."""

    def __init__(
        self, drafter: Drafter, vocab_size: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`vocab_size` is the served model's."""
        self._drafter = drafter
        self._vocab_size = vocab_size
        self._clock = clock
        self._usual = Acceptance()
        self._acceptances: dict[Sequence, Acceptance] = {}
        self._logprobs: dict[Sequence, list[float]] = {}
        """Of the guesses in the current step."""
        self._step_time = StepTime()
        self._guess_seconds = Average(0, 0)
        self._read_seconds = Average(0, 0)
        """For each token of a backlog."""
        self._speedup = Average(1, 1)
        self._spent = 0.0
        """On the current step's drafts."""
        self._probing_seconds = 0.0

    def propose(self, sequences: list[Sequence], budget: int) -> list[list[int]]:
        started = self._clock()
        self._logprobs = {}
        drafts: dict[Sequence, list[int]] = {}
        unfinished = [sequence for sequence in sequences if _room(sequence) > 0]
        if unfinished and self._step_time.of(1) > 0:
            token_seconds = self._step_time.of(len(sequences)) / len(sequences)
            chosen = self._worth_drafting(unfinished, token_seconds)[:budget]
            probed = [] if chosen else self._worth_probing(unfinished)
            drafts = self._draft(self._caught_up(chosen or probed), budget, token_seconds, bool(probed))
            if probed:
                self._probing_seconds -= self._clock() - started + self._step_time.per_row
        self._spent = self._clock() - started
        return [drafts.get(sequence, []) for sequence in sequences]

    def observe(self, batch: Batch, seconds: float) -> None:
        self._drafter.observe(batch)
        chunks = batch.chunks
        for chunk in chunks:
            if chunk.draft and (acceptance := self._acceptances.get(chunk.sequence)):
                for index, logprob in enumerate(self._logprobs[chunk.sequence][: chunk.accepted + 1]):
                    for each in (acceptance, self._usual):
                        each.add(logprob, index < chunk.accepted)
        if all(chunk.count == 1 for chunk in chunks):
            self._step_time.add(sum(1 + len(chunk.draft) for chunk in chunks), seconds)
            tokens = sum(1 + chunk.accepted for chunk in chunks)
            plain_seconds = tokens * self._step_time.of(len(chunks)) / len(chunks)
            self._speedup.add(plain_seconds / (seconds + self._spent))
            self._probing_seconds = min(
                _MAX_PROBING_SECONDS, self._probing_seconds + _PROBING_SHARE * seconds
            )

    def forget(self, sequence: Sequence) -> None:
        self._acceptances.pop(sequence, None)
        self._drafter.forget(sequence)

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if sequence not in self._acceptances:
            self._acceptances[sequence] = self._usual.inherit()
        return self._acceptances[sequence]

    def _worth_drafting(self, sequences: list[Sequence], token_seconds: float) -> list[Sequence]:
        """Those whose answers should repay reading their backlog, if together they repay a guess."""
        gains = {
            sequence: self._acceptance(sequence).overall.value * token_seconds - self._step_time.per_row
            for sequence in sequences
        }
        gains = {sequence: gain for sequence, gain in gains.items() if gain > 0}
        if sum(gains.values()) <= self._guess_seconds.value:
            return []
        share = self._guess_seconds.value / len(gains)
        return [
            sequence
            for sequence, gain in gains.items()
            if (gain - share) * _expected_tokens(sequence) / 2 >= self._backlog_seconds(sequence)
        ]

    def _worth_probing(self, sequences: list[Sequence]) -> list[Sequence]:
        available = self._probing_seconds - self._guess_seconds.value - self._step_time.per_row
        if available < 0:
            return []
        cheapest = min(sequences, key=self._backlog_seconds)
        return [cheapest] if self._backlog_seconds(cheapest) <= available else []

    def _backlog_seconds(self, sequence: Sequence) -> float:
        per_token = self._read_seconds.value or _FIRST_READ_SHARE * self._guess_seconds.value
        return (self._drafter.backlog(sequence) - 1) * per_token

    def _caught_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Reads long backlogs, for no longer than a stream may pause. Returns those that can draft now."""
        deadline = self._clock() + TARGET_PAUSE
        ready = []
        for sequence in sequences:
            while has_room := self._drafter.prepare(sequence):
                backlog = self._drafter.backlog(sequence)
                started = self._clock()
                if backlog <= MIN_SLICE or started >= deadline:
                    break
                in_time = (deadline - started) / self._read_seconds.value if self._read_seconds.value else 0
                count = min(backlog - 1, MAX_READ, max(MIN_SLICE, int(in_time)))
                self._drafter.read(sequence, count)
                self._read_seconds.add((self._clock() - started) / count)
            if has_room and backlog <= MIN_SLICE:
                ready.append(sequence)
        return ready

    def _draft(
        self, sequences: list[Sequence], budget: int, token_seconds: float, is_probe: bool
    ) -> dict[Sequence, list[int]]:
        # The better drafting goes, the sooner a token would have come anyway.
        token_seconds /= max(1, self._speedup.value)
        row_seconds = self._step_time.per_row
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in sequences}
        chances = dict.fromkeys(sequences, 1.0)
        """For those that go on, the chance that all their guesses so far are right."""
        while chances:
            started = self._clock()
            guesses = self._drafter.guess({sequence: drafts[sequence] for sequence in chances})
            self._guess_seconds.add(self._clock() - started)
            gains = {}
            for sequence, (token, logprob, *_) in zip(chances, guesses, strict=True):
                acceptance = self._acceptance(sequence)
                chances[sequence] *= acceptance.of(logprob)
                # A first guess is always checked, or the estimates that rule it out could never change.
                is_worth_a_row = not drafts[sequence] or chances[sequence] * token_seconds > row_seconds
                if not 0 <= token < self._vocab_size:
                    acceptance.overall.add(0)
                elif budget and is_worth_a_row:
                    budget -= 1
                    drafts[sequence].append(token)
                    self._logprobs.setdefault(sequence, []).append(logprob)
                    gain = chances[sequence] * acceptance.overall.value * token_seconds - row_seconds
                    if gain > 0 and len(drafts[sequence]) < _room(sequence):
                        gains[sequence] = gain
            goes_on = budget and not is_probe and sum(gains.values()) > self._guess_seconds.value
            chances = {sequence: chances[sequence] for sequence in gains} if goes_on else {}
        return drafts


def _room(sequence: Sequence) -> int:
    """The longest draft that leaves room for one more token."""
    return sequence.max_length - sequence.tokens.length - 1


def _expected_tokens(sequence: Sequence) -> int:
    return min(_room(sequence), max(_EXPECTED_TOKENS, sequence.tokens.length - sequence.prompt_length))
