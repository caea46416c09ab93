"""Tells the control tokens that a template writes from those that a client's text spells.

A template is a program, which may cut, join and quote what it is given. So a chat is rendered a second
time, with a code in place of each letter of the client's that could begin a control token. Codes are
digits, which pass through every filter unchanged.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from elinvar.errors import RequestError
from elinvar.text.control_tokens import ChatText, ControlTokens

_CODE_DIGITS = 15
_NAMING_KEYS = ("name", "arguments", "parameters")
"""Below these are names that a template may put in brackets of its own, as `<name>`."""


class Provenance:
    """Renders chats for one template."""

    def __init__(self, controls: ControlTokens) -> None:
        self.controls = controls
        # A first letter such as "e" is in every key that a template reads, so such a token counts only whole.
        marks = {text[0] for text in controls.ids if not text[0].isalnum() and not text[0].isspace()}
        self._beginnings = re.compile("|".join([*map(re.escape, sorted(marks)), controls.pattern.pattern]))
        self._tails = tuple(text[1:] for text in controls.ids if len(text) > 2)

    def render(self, render: Callable[[Callable[[Any], Any]], str]) -> ChatText:
        """`render` gives a chat's prompt, after passing all that the client supplied through its argument."""
        codes = _Codes(self._beginnings, self._tails)
        coded = render(codes.hide)
        if not codes.by_letter:
            return ChatText(coded)
        text, hidden = codes.reveal(coded)
        matches = self.controls.pattern.finditer(text)
        literal_starts = frozenset(
            match.start()
            for match in matches
            if bisect_left(hidden, match.start()) < bisect_left(hidden, match.end())
        )
        guarded = ChatText(text, literal_starts)

        # A template may look for markup, as for the end of earlier thinking, and codes hide that from it.
        with suppress(RequestError):
            plain = ChatText(render(lambda value: value))
            if self._structure(plain) == self._structure(guarded):
                return plain
        return guarded

    def _structure(self, chat: ChatText) -> list[str]:
        return [match[0] for match in self.controls.written(chat)]


class _Codes:
    """The codes of one chat. They are random, so that no client can write one."""

    def __init__(self, beginnings: re.Pattern[str], tails: tuple[str, ...]) -> None:
        self.by_letter: dict[str, str] = {}
        self._beginnings = beginnings
        self._tails = tails

    def hide(self, value: Any, is_name: bool = False) -> Any:
        """A copy of JSON, with codes in its keys and strings."""
        if isinstance(value, str):
            if is_name and value and (value + ">").startswith(self._tails):
                return self._coded(value[0]) + self.hide(value[1:])
            return self._beginnings.sub(lambda match: self._coded(match[0]), value)
        if isinstance(value, Mapping):
            return {
                self.hide(key, is_name): self.hide(item, is_name or key in _NAMING_KEYS)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide(item, is_name) for item in value]
        return value

    def reveal(self, coded: str) -> tuple[str, list[int]]:
        """The text with letters for codes, and where those letters are."""
        letters = {code: letter for letter, code in self.by_letter.items()}
        places: list[int] = []

        def letter(match: re.Match[str]) -> str:
            places.append(match.start() - _CODE_DIGITS * len(places))
            return letters[match[0]]

        return re.sub("|".join(letters), letter, coded), places

    def _coded(self, text: str) -> str:
        """The text, with a code for its first letter."""
        if text[0] not in self.by_letter:
            # Only a code's first digit is 9, so the digits beside one cannot shift it.
            digits = (secrets.choice("012345678") for _ in range(_CODE_DIGITS))
            self.by_letter[text[0]] = "9" + "".join(digits)
        return self.by_letter[text[0]] + text[1:]
