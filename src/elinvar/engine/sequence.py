"""A sequence, as the scheduler sees it.

    tokens   [ prompt .................... | answer so far ]
             [ computed ......... | remaining ............ ]
    blocks   [ published | its own ......................... ]

A sequence is decoding when one token remains, and gets a new token once none does.
"""

from dataclasses import dataclass, field, replace

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.block_pool import block_key
from elinvar.engine.speculation.ngram import NgramDrafter
from elinvar.request.events import Logprob


@dataclass(eq=False)
class Sequence:
    request_id: int
    tokens: list[int]
    prompt_length: int
    max_length: int
    salt: bytes = b""
    """Only sequences with the same salt share blocks."""
    prompt_scores: list[Logprob] | None = None
    """Entry i scores token i + 1. The samples of a request fill one list together."""
    drafter: NgramDrafter | None = None
    client: int = 0
    """Sequences that were submitted together take their share of the engine together."""
    parent_tail: bytes | None = None
    """The key of an unfinished block that holds this sequence's last tokens but one."""

    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    """Found in the cache when the sequence was first admitted."""
    arrival: int = 0
    last_turn: int = 0
    known_hits: int = 0
    """Leading blocks that were in the cache when the scheduler last looked."""
    _keys: list[bytes] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_streaming(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. It cannot come from the cache."""
        return len(self.prompt_scores or ()) if self.is_scoring else len(self.tokens) - 1

    @property
    def tail_key(self) -> bytes:
        """The key of the unfinished block at its end."""
        full = len(self.tokens) // BLOCK_SIZE
        return block_key(self.key(full - 1) if full else self.salt, self.tokens[full * BLOCK_SIZE :])

    def child(self, token: int) -> "Sequence":
        """A new sequence that goes on from this one, on its blocks if they are still in the cache."""
        tokens, tail = [*self.tokens, token], self.tail_key
        return replace(
            self,
            tokens=tokens,
            parent_tail=tail,
            computed=0,
            blocks=[],
            cached_tokens=0,
            _keys=list(self._keys),
        )

    def key(self, block: int) -> bytes:
        """The key of one of its full blocks."""
        while len(self._keys) <= block:
            start = len(self._keys) * BLOCK_SIZE
            self._keys.append(
                block_key(
                    self._keys[-1] if self._keys else self.salt, self.tokens[start : start + BLOCK_SIZE]
                )
            )
        return self._keys[block]
