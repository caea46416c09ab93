"""A sequence of tokens, as the scheduler and the cache manager see it.

    tokens   [ prompt .................... | answer so far ]
             [ computed ......... | remaining ............ ]
    a table  [ published | its own ......................... ]

A sequence is decoding when one token remains, and gets a new token once none does.
"""

import hashlib
from array import array
from dataclasses import dataclass, field

from elinvar.backend.base import BLOCK_SIZE


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a block by its tokens and all that comes before them.

    Nobody can craft a collision of this hash, so a hit needs no comparison of tokens.
    """
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=32).digest()


@dataclass(eq=False)
class Sequence:
    request_id: int
    tokens: list[int]
    prompt_length: int
    max_length: int
    salt: bytes = b""
    """Only sequences with the same salt share blocks."""
    submission: int = 0
    """Sequences that were submitted together take their share of the engine together."""
    outputs_from: int | None = None
    """The first position whose logits its job needs, while that is not just the last."""
    may_draft: bool = False
    """Whether its job can take several tokens in one step."""
    parent_tail: bytes | None = None
    """The key of an unfinished block that holds this sequence's last tokens but one."""

    # The cache manager's.
    computed: int = 0
    tables: list[list[int]] = field(default_factory=list)
    """A block table for each cache group, while it runs."""
    known_hits: int | None = None
    """The blocks of its prefix that were cached when it was last looked up."""

    # The scheduler's.
    cached_tokens: int | None = None
    """Found in the cache when the sequence was first admitted."""
    arrival: int = 0
    last_turn: int = 0

    _keys: list[bytes] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_streaming(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. It cannot come from the cache."""
        return len(self.tokens) - 1 if self.outputs_from is None else self.outputs_from

    @property
    def tail_key(self) -> bytes:
        """The key of the unfinished block at its end."""
        full = len(self.tokens) // BLOCK_SIZE
        parent = self.key(full - 1) if full else self.salt
        return block_key(parent, self.tokens[full * BLOCK_SIZE :])

    def key(self, block: int) -> bytes:
        """The key of one of its full blocks."""
        keys = self._keys
        while len(keys) <= block:
            parent = keys[-1] if keys else self.salt
            start = len(keys) * BLOCK_SIZE
            keys.append(block_key(parent, self.tokens[start : start + BLOCK_SIZE]))
        return keys[block]

    def child(self, token: int) -> "Sequence":
        """A new sequence that goes on from this one, on its blocks if they are still in the cache."""
        return Sequence(
            self.request_id,
            [*self.tokens, token],
            self.prompt_length,
            self.max_length,
            self.salt,
            self.submission,
            parent_tail=self.tail_key,
            cached_tokens=0,
            last_turn=self.last_turn,
            _keys=list(self._keys),
        )
