"""Prints an answer as it arrives."""

import re
import sys
import time
from collections.abc import Generator
from contextlib import closing

from elinvar.errors import ElinvarError
from elinvar.request.events import Event

# A terminal would obey these, and the model's text must stay text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_answer(events: Generator[Event, None, None], pieces: list[str]) -> str:
    """Prints an answer's text, and returns a line on how it ended.

    The text is also added to `pieces`, so that the caller has it after Ctrl-C.
    """
    started = time.perf_counter()
    with closing(events):
        try:
            for event in events:
                pieces.append(event.text)
                print(_escaped(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
        finally:
            print(flush=True)
    if event.finish_reason == "error":
        raise ElinvarError(f"generation failed: {event.stop_reason}")
    count = len(pieces) - 1 if event.token_id is None else len(pieces)
    speed = count / (time.perf_counter() - started)
    ending = f"{event.finish_reason} ({event.stop_reason!r})"
    return f"[{count} tokens, {speed:.0f} a second; {ending}; seed {event.seed}]"


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
