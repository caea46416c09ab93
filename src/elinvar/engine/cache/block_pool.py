"""The blocks of one cache group, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """A block is in use, idle (unused, but still findable by its key), or blank.

    Once `max_idle` blocks are idle, the oldest is overwritten before new memory is touched.
    """

    def __init__(self, size: int, max_idle: int) -> None:
        self.size = size
        self._max_idle = max_idle
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blank: list[int] = []
        self._touched = 0
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def block_of(self, key: bytes) -> int:
        return self._block_of[key]

    def in_use(self, block: int) -> bool:
        return block in self._users

    def allocate(self) -> int:
        """Takes a block to write to. There must be a free one."""
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self.size and len(self._idle) <= self._max_idle:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            self.unpublish(block)
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        """Takes a block that `block_of` returned."""
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block, which must never be written again."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def unpublish(self, block: int) -> None:
        if (key := self._key_of.pop(block, None)) is not None:
            del self._block_of[key]

    def discard(self, key: bytes) -> None:
        """Blanks an idle block that nobody will want, so that it pushes no other out of the cache."""
        if (block := self._block_of.get(key)) is not None and block in self._idle:
            self.share(block)
            self.release([block], keep=False)

    def release(self, blocks: Sequence[int], keep: bool) -> None:
        """Gives blocks back. With `keep`, the published ones stay findable.

        Tails go idle first, so they are overwritten before the heads that they depend on.
        """
        users = self._users
        for block in reversed(blocks):
            if (count := users[block]) > 1:
                users[block] = count - 1
                continue
            del users[block]
            if keep and block in self._key_of:
                self._idle[block] = None
            else:
                self.unpublish(block)
                self._blank.append(block)
