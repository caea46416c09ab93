"""A queue that is fair between submissions."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class RoundRobin(Generic[_T]):
    """Has a first-in, first-out lane for each key, and takes from the lanes in turns."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[Hashable, deque[_T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def push(self, key: Hashable, item: _T, first: bool = False) -> None:
        """Adds an item at the end of its lane, or else `first` in it."""
        lane = self._lanes.setdefault(key, deque())
        if first:
            lane.appendleft(item)
        else:
            lane.append(item)

    def pop(self) -> _T:
        key, lane = self._lanes.popitem(last=False)
        item = lane.popleft()
        if lane:
            self._lanes[key] = lane
        return item
