"""Finds stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Iterable


class StopScanner:
    """Scans one answer. However it is cut, the stop that ends first wins, and of those the longest.

    Copies share the stops. A character costs about the same, however long they are.
    """

    def __init__(self, stops: Iterable[str], keep_stop: bool) -> None:
        self._stops = tuple(sorted(set(stops)))
        self._keep_stop = keep_stop
        self._tail = ""  # The longest end of the text that could still grow into a stop.

    def push(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop if one was found.

        A stop that ends in text pushed while not `armed` is ordinary text.
        """
        if not self._stops:
            return text, None
        window = self._tail + text
        if armed and (match := self._first_match(window)):
            end, stop = match
            # With `keep_stop` nothing is held back, so the tail has been sent already.
            last_text = window[len(self._tail) : end] if self._keep_stop else window[: end - len(stop)]
            self._tail = ""
            return last_text, stop
        held = 0
        while held < len(window) and not self._begins_a_stop(window[held:]):
            held += 1
        self._tail = window[held:]
        return text if self._keep_stop else window[:held], None

    def flush(self) -> str:
        """The text that was held back, once no more will come."""
        tail, self._tail = self._tail, ""
        return "" if self._keep_stop else tail

    def _first_match(self, window: str) -> tuple[int, str] | None:
        """The first place after the tail where a stop ends, and the longest stop that ends there."""
        for end in range(len(self._tail) + 1, len(window) + 1):
            if window.endswith(self._stops, 0, end):
                return end, max((stop for stop in self._stops if window.endswith(stop, 0, end)), key=len)
        return None

    def _begins_a_stop(self, text: str) -> bool:
        """Whether a longer stop starts with the text. If any does, the next in sorted order does."""
        following = bisect.bisect_right(self._stops, text)
        return following < len(self._stops) and self._stops[following].startswith(text)
