"""A bounded memory of the prefixes that have been computed."""

from collections import OrderedDict

# They stand for a million tokens, in a few megabytes.
_MAX_KEYS = 2**15


class RecentKeys:
    """The keys of blocks, without their contents. One that comes again shows where requests branch."""

    def __init__(self) -> None:
        self._keys: OrderedDict[bytes, None] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._keys

    def add(self, key: bytes) -> None:
        self._keys[key] = None
        self._keys.move_to_end(key)
        if len(self._keys) > _MAX_KEYS:
            self._keys.popitem(last=False)
