"""Reads a chat's messages from a terminal or a pipe."""

import contextlib
import io
import sys
from collections.abc import Iterator

from elinvar.cli.terminal import note

_QUOTES = '"""'


def typed_messages() -> Iterator[str]:
    """Yields each line, or the lines from one that begins with three quotes to one that ends with them."""
    if sys.stdin is None:
        return
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Only that message fails.
    if sys.stdin.isatty():
        _enable_editing()
    while True:
        try:
            message = _read_message()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\n[/exit or Ctrl-D leaves]")
        else:
            yield message


def _read_message() -> str:
    text = _read_line("\n> ").lstrip("\ufeff").strip()
    if text.startswith(_QUOTES) and text.count(_QUOTES) == 1:
        with contextlib.suppress(EOFError):
            while not text[len(_QUOTES) :].rstrip().endswith(_QUOTES):
                text += "\n" + _read_line("... ")
        text = text.rstrip().removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n")
    return text


def _read_line(prompt: str) -> str:
    if not sys.stdin.isatty():
        return input().removesuffix("\r")
    if sys.stdout.isatty():
        return input(prompt)
    note(prompt, end="")  # Standard output is for the answers.
    return input()


def _enable_editing() -> None:
    """Gives `input` editing and history, and keeps the lines of a pasted text in one message."""
    with contextlib.suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
