"""What goes into the engine."""

from typing import TypeAlias

import msgspec

from elinvar.request.pooling import Pooling
from elinvar.sampling.grammar import Grammar
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.rules import Counting
from elinvar.sampling.thinking import ThinkingBudget

TokenIds: TypeAlias = tuple[int, ...]


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """A checked, tokenized and seeded request. Nothing outside it has a say in its answer.

    Only the input pipeline makes one. It shares nothing mutable with the caller, and never changes.
    """

    prompt: TokenIds
    params: SamplingParams
    seed: int
    allow_empty: bool
    """Whether the answer may end before its first visible character."""
    bad_sequences: tuple[TokenIds, ...] = ()
    """Runs of tokens that the answer never completes."""
    stop_sequences: tuple[TokenIds, ...] = ()
    """Runs of tokens that end the answer, and stay in it."""
    counting: Counting = "answer"
    """What the presence and frequency penalties count."""
    grammar: Grammar | None = None
    shown_ids: TokenIds = ()
    """Special tokens that stay in the text, for a parser to find."""
    turn_end_ids: TokenIds = ()
    """Tokens that end a chat's reply, and count among the model's end tokens."""
    thinking_budget: ThinkingBudget | None = None
    branch_points: tuple[int, ...] = ()
    """Rising token counts, within the prompt, at which a later request may part from it: the starts of up
    to four of a chat's messages. They are hints, and change no answer."""
    pooling: Pooling | None = None
    """With this, it asks for a vector or a score, and generates nothing."""

    @property
    def sequences(self) -> int:
        """How many sequences it runs at once: its samples, or its beams."""
        return max(self.params.n, self.params.beam_width)
