"""The blocks of one cache group, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """A block is in use, idle (unused, but still findable by its key), or blank.

    Blank blocks are used first, then new memory, and only then is the oldest idle block overwritten.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blank: list[int] = []
        self._touched = 0
        self._block_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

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
        elif self._touched < self.size:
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
        """Offers the positions of a block that `key` names, which must never be written again.

        Only a full block is shared. One that is found by a shorter prefix is copied.
        """
        if key not in self._block_of:
            self._block_of[key] = block
            self._keys_of.setdefault(block, []).append(key)

    def unpublish(self, block: int) -> None:
        for key in self._keys_of.pop(block, ()):
            del self._block_of[key]

    def touch(self, block: int) -> None:
        """Makes an idle block the last to be overwritten."""
        if block in self._idle:
            self._idle.move_to_end(block)

    def discard(self, key: bytes) -> None:
        """Drops a key of an idle block. With its last the block is blank, and pushes no other out."""
        block = self._block_of.get(key)
        if block is None or block not in self._idle:
            return
        if len(self._keys_of[block]) > 1:
            self._keys_of[block].remove(key)
            del self._block_of[key]
        else:
            self.share(block)
            self.release([block], keep=False)

    def discard_all(self, owner: bytes) -> None:
        """Makes the idle blocks blank whose keys begin with `owner`."""
        for block in [block for block in self._idle if self._keys_of[block][0].startswith(owner)]:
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
            if keep and block in self._keys_of:
                self._idle[block] = None
            else:
                self.unpublish(block)
                self._blank.append(block)
