"""A sequence's tokens. They are packed, and all samples and beams of a request share its prompt."""

import bisect
import hashlib
from array import array
from collections.abc import Iterable, Iterator
from typing import overload

import numpy as np

from elinvar.backend.base import BLOCK_SIZE, Ids


def owner_of(adapter: str) -> bytes:
    """What begins the keys of an adapter's blocks, so that they can be dropped with it."""
    return bytes.fromhex(adapter[:8])


class Tokens:
    """Reads like a list of the prompt and the answer so far, and names its blocks for the prefix cache."""

    __slots__ = ("_answer", "_answer_keys", "_owner", "_prompt", "_prompt_keys", "_salt", "length")

    def __init__(self, prompt: Iterable[int], salt: bytes = b"", owner: bytes = b"") -> None:
        """Only tokens with the same salt have the same keys. Each key begins with `owner`, a few bytes."""
        self._salt = salt
        self._owner = owner
        self._prompt = array("i", prompt)
        self._prompt_keys: list[bytes] = []
        """Of the blocks that lie within the prompt, as far as any fork has asked for them."""
        self._answer = array("i")
        self._answer_keys: list[bytes] = []
        self.length = len(self._prompt)
        """Quicker to read than `len`, for code that runs for every sequence in every step."""

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self.length)
            return self._between(start, stop).tolist()
        position = range(self.length)[index]
        return self._between(position, position + 1)[0]

    def as_ids(self) -> Ids:
        return np.frombuffer(self._prompt + self._answer, np.int32)

    def append(self, token: int) -> None:
        self._answer.append(token)
        self.length += 1

    def fork(self, more: Iterable[int] = ()) -> "Tokens":
        """A copy that goes on with `more`."""
        other = Tokens((), self._salt, self._owner)
        other._prompt = self._prompt
        other._prompt_keys = self._prompt_keys
        other._answer = self._answer + array("i", more)
        other._answer_keys = list(self._answer_keys)
        other.length = len(self._prompt) + len(other._answer)
        return other

    def detached(self) -> "Tokens":
        """A copy that shares nothing that changes, for another thread."""
        other = self.fork()
        other._prompt_keys = list(self._prompt_keys)
        return other

    def key(self, block: int) -> bytes:
        """The key of a full block."""
        prompt_blocks = len(self._prompt) // BLOCK_SIZE
        if block < prompt_blocks:
            keys = self._prompt_keys
            first = 0
        else:
            keys = self._answer_keys
            first = prompt_blocks
        while first + len(keys) <= block:
            index = first + len(keys)
            keys.append(self._hash(index, (index + 1) * BLOCK_SIZE))
        return keys[block - first]

    @property
    def tail_key(self) -> bytes:
        """The key of the unfinished block at the end."""
        return self.prefix_key(self.length)

    def prefix_key(self, length: int) -> bytes:
        """The key of the first `length` tokens, as an unfinished block. It is never a full block's."""
        return self._hash(length // BLOCK_SIZE, length)

    def parent_key(self, block: int) -> bytes:
        """The key of all that comes before a block."""
        return self.key(block - 1) if block else self._salt

    def common_blocks(self, other: "Tokens", first: int, limit: int) -> int:
        """How many full blocks both begin with, up to `limit`; 0 unless that is more than `first`."""
        if first >= limit or self.key(first) != other.key(first):
            return 0
        return bisect.bisect_left(range(limit), True, first, key=lambda at: self.key(at) != other.key(at))

    def _hash(self, block: int, end: int) -> bytes:
        """Names a block by its tokens and all that comes before them.

        Nobody can craft a collision of this hash, so a hit needs no comparison of tokens.
        """
        tokens = self._between(block * BLOCK_SIZE, end)
        digest = hashlib.blake2b(self.parent_key(block) + tokens.tobytes(), digest_size=32).digest()
        return self._owner + digest[len(self._owner) :]

    def _between(self, start: int, stop: int) -> "array[int]":
        split = len(self._prompt)
        if start >= split:
            return self._answer[start - split : max(0, stop - split)]
        return self._prompt[start:stop] + self._answer[: max(0, stop - split)]
