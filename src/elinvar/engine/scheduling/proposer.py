"""What the scheduler asks for drafts. A wrong draft costs time, and never a bit."""

from typing import Final, Protocol

from elinvar.engine.scheduling.batch import Batch
from elinvar.engine.sequence import Sequence

MAX_DRAFT: Final = 11
"""Drafts fill a step up to one row more than this. Beyond that a row is no longer nearly free."""


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence], budget: int) -> list[list[int]]:
        """A draft of each sequence's next tokens, with at most `budget` tokens in all.

        A draft may be empty. It leaves room for one more token before the sequence's `max_length`.
        """

    def observe(self, batch: Batch, seconds: float) -> None:
        """Is shown each finished step, with the model's time. Its chunks say how their drafts fared."""

    def forget(self, sequence: Sequence) -> None:
        """Is told that a sequence has stopped running, maybe within a step that it has yet to observe."""
