"""A sequence of tokens, as the scheduler and the cache manager see it.

    tokens   [ prompt .................... | answer so far ]
             [ computed ......... | remaining ............ ]
    a table  [ published | its own ......................... ]

A sequence is decoding when one token remains, and gets a new token once none does. If it has a
grammar it may stay at none for some steps, until the grammar has followed that token.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from elinvar.backend.base import BASE, BLOCK_SIZE, SampleRequest, Variant
from elinvar.engine.tokens import Tokens
from elinvar.request.pooling import Pooling


@dataclass(slots=True, eq=False)
class Sequence:
    request_id: int
    tokens: Tokens
    prompt_length: int
    max_length: int
    submission: int = 0
    """Sequences that were submitted together take their share of the engine together."""
    outputs_from: int | None = None
    """The first position whose logits its job needs, while that is not just the last."""
    next_sample: Callable[[int], SampleRequest] | None = None
    """How its next token will be sampled from a row of logits, if its job can take drafts."""
    is_steady: Callable[[], bool] = bool
    """Whether all its further tokens will be sampled as the next is, and be taken as soon as they are."""
    parent_tail: bytes | None = None
    """The key of an unfinished block that holds this sequence's last tokens but one."""
    weight: int = 1
    """How many ordinary sequences it counts as, against its submission's allowance."""
    branch_points: tuple[int, ...] = ()
    """Counts of its prompt's tokens after which a later request may go another way, in order."""
    has_siblings: bool = False
    """Whether other sequences of its request have the same prompt."""
    pooling: Pooling | None = None
    """What an encoder is to make of it."""
    variant: Variant = BASE

    # The cache manager's.
    computed: int = 0
    tables: list[list[int]] = field(default_factory=list)
    """A block table for each cache group, while it runs."""
    checkpoints: tuple[int, ...] = ()
    """Where the current step takes snapshots of its recurrent state."""
    known_hits: int | None = None
    """The blocks of its prefix that had been computed when it was last looked up."""
    known_snapshot: int = 0
    """The tokens of the longest prefix that then had a snapshot."""

    # The scheduler's.
    cached_tokens: int | None = None
    """Found in the cache when the sequence was first admitted."""
    arrival: int = 0
    last_turn: int = 0

    @property
    def remaining(self) -> int:
        return self.tokens.length - self.computed

    @property
    def is_streaming(self) -> bool:
        return self.tokens.length > self.prompt_length

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. It cannot come from the cache."""
        return self.tokens.length - 1 if self.outputs_from is None else self.outputs_from

    def child(self, token: int) -> "Sequence":
        """A new sequence that goes on from this one, on its blocks if they are still in the cache."""
        return Sequence(
            self.request_id,
            self.tokens.fork([token]),
            self.prompt_length,
            self.max_length,
            self.submission,
            parent_tail=self.tokens.tail_key,
            known_hits=self.tokens.length // BLOCK_SIZE,
            known_snapshot=self.tokens.length,
            variant=self.variant,
            cached_tokens=0,
            last_turn=self.last_turn,
        )
