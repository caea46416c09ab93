"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Scans one answer. However it is cut, the stop that ends first wins, and of those the longest."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._tail = ""  # The longest end of the text that could still grow into a stop.

    def push(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now safe to send, and the stop if one was found.

        A stop that ends in text pushed while not `armed` is ordinary text.
        """
        if not self._stops:
            return text, None
        window = self._tail + text
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if armed and (at := window.find(stop, max(0, len(self._tail) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            # With `keep_stop` nothing is held back, so the tail has been sent already.
            last_text = window[len(self._tail) : end] if self._keep_stop else window[:start]
            self._tail = ""
            return last_text, stop
        held = min(partial_match(window, stop) for stop in self._stops)
        self._tail = window[held:]
        return text if self._keep_stop else window[:held], None

    def flush(self) -> str:
        """The text that was held back, once no more will come."""
        tail, self._tail = self._tail, ""
        return "" if self._keep_stop else tail


def partial_match(window: str, stop: str) -> int:
    """Where the longest unfinished occurrence starts, or the window's length if there is none."""
    at = window.find(stop[0], max(0, len(window) - len(stop) + 1))
    while at >= 0 and not stop.startswith(window[at:]):
        at = window.find(stop[0], at + 1)
    return len(window) if at < 0 else at
