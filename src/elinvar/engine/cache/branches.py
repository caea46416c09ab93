"""Finds where requests part ways, from the prefixes that they have in common."""

from elinvar.backend.base import BLOCK_SIZE
from elinvar.engine.cache.recent_keys import RecentKeys
from elinvar.engine.sequence import Sequence


class Branches:
    """Knows prefixes by their whole blocks, whether or not anything of them is still cached."""

    def __init__(self) -> None:
        self.computed = RecentKeys()
        self._announced = RecentKeys()
        self._forks = RecentKeys()
        """The last common block of each prompt and the earlier one that is most like it."""
        self._last_request: int | None = None

    def announce(self, sequence: Sequence) -> None:
        """Notes a new prompt, so that one that is computed before it can leave it a snapshot."""
        if sequence.request_id == self._last_request:
            return
        self._last_request = sequence.request_id
        for index in reversed(range((sequence.prompt_length - 1) // BLOCK_SIZE)):
            key = sequence.tokens.key(index)
            if key in self._announced:
                self._forks.add(key)
                return
            self._announced.add(key)

    def commit(self, sequence: Sequence, before: int) -> None:
        for index in range(before // BLOCK_SIZE, sequence.computed // BLOCK_SIZE):
            self.computed.add(sequence.tokens.key(index))

    def longest_computed(self, sequence: Sequence, first_block: int) -> int:
        """The blocks of its longest prefix that any sequence has computed, and at least `first_block`."""
        for index in reversed(range(first_block, sequence.first_output // BLOCK_SIZE)):
            if sequence.tokens.key(index) in self.computed:
                return index + 1
        return first_block

    def ahead(self, sequence: Sequence, end: int) -> list[int]:
        """Where other prompts leave the tokens that it is about to compute, up to `end`."""
        blocks = range(sequence.computed // BLOCK_SIZE, min(end, sequence.prompt_length) // BLOCK_SIZE)
        return [(index + 1) * BLOCK_SIZE for index in blocks if sequence.tokens.key(index) in self._forks]
