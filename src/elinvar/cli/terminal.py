"""Prints an answer as it arrives, and notes beside it."""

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
                print_text(event.text)
        finally:
            print(flush=True)
    if event.finish_reason == "error":
        raise ElinvarError(f"generation failed: {event.stop_reason}")
    count = len(pieces) - 1 if event.token_id is None else len(pieces)
    return describe_ending(count, started, event.finish_reason, event.stop_reason, event.seed)


def describe_ending(
    tokens: int, started: float, finish_reason: object, stop_reason: object, seed: object
) -> str:
    """`started` is a reading of `time.perf_counter`."""
    speed = tokens / (time.perf_counter() - started)
    return f"[{tokens} tokens, {speed:.0f} a second; {finish_reason} ({stop_reason!r}); seed {seed}]"


def print_text(text: str) -> None:
    """A model's text. A file or a pipe gets it exactly."""
    print(escaped(text) if sys.stdout.isatty() else text, end="", flush=True)


def note(text: str, end: str = "\n") -> None:
    """Prints on standard error, dimly."""
    text = escaped(text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)
