"""Finished responses, kept in memory so that later requests can refer to them."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeAlias

from elinvar.errors import ElinvarError
from elinvar.server.serializing import Encoded, Json

StoreKey: TypeAlias = tuple[str, Literal["input", "output"]]
"""A response's id, and one of its two lists of items."""

# What a response's Python objects take. Charging it bounds the number of responses too.
_OVERHEAD_BYTES = 4096
# One response may take this fraction of the store, so that it cannot push all others out.
_LARGEST_SHARE = 8


class StoredItemsWanted(ElinvarError):
    """A reader needs items from the store. The service calls it again with them."""

    def __init__(self, keys: Collection[StoreKey]) -> None:
        super().__init__(keys)
        self.keys = keys


@dataclass(frozen=True)
class StoredResponse:
    """All that is large in it is JSON already, which only the sandbox parses."""

    fields: Json
    """The response object, without its output."""
    input: Encoded
    """Its whole conversation, so that it does not depend on an earlier response."""
    output: Encoded

    @property
    def nbytes(self) -> int:
        values = (*self.fields.values(), self.input, self.output)
        return _OVERHEAD_BYTES + sum(len(value.data) for value in values if isinstance(value, Encoded))


class ResponseStore:
    """The least recently used response goes first."""

    def __init__(self, max_bytes: int) -> None:
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    def add(self, response_id: str, response: StoredResponse) -> bool:
        """False if the response is too large."""
        if response.nbytes > self._max_bytes // _LARGEST_SHARE:
            return False
        self._responses[response_id] = response
        self.nbytes += response.nbytes
        while self.nbytes > self._max_bytes:
            self.remove(next(iter(self._responses)))
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        if response_id in self._responses:
            self._responses.move_to_end(response_id)
        return self._responses.get(response_id)

    def items(self, keys: Collection[StoreKey]) -> dict[StoreKey, bytes]:
        """The JSON of those lists that are stored."""
        found = {}
        for response_id, side in keys:
            if response := self.get(response_id):
                found[response_id, side] = (response.input if side == "input" else response.output).data
        return found

    def remove(self, response_id: str) -> None:
        self.nbytes -= self._responses.pop(response_id).nbytes
