"""Ends a reply's thinking when its budget is spent, by forcing the tokens that close it."""

import msgspec


class ThinkingBudget(msgspec.Struct, frozen=True, kw_only=True):
    tokens: int
    start: str
    end: str
    """The texts that begin and end thinking."""
    has_begun: bool
    """Whether the prompt has begun it."""
    closing: tuple[int, ...]
    """The tokens to force. They begin with those of `end`."""
    final_closing: tuple[int, ...] = ()
    """Where a reply can think again, those to force from the second time on, which begin the answer."""


class ThinkingMeter:
    """Counts one sample's thinking. Its state is a function of the tokens accepted, and a copy is a fork."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._left = budget.tokens
        self._is_thinking = budget.has_begun
        self._is_over = False
        self._was_closed = False
        self._recent = ""
        """The text since the last marker, as far as the next one could reach back."""
        self._forced: tuple[int, ...] = ()
        self._close_if_spent()

    @property
    def forced(self) -> int | None:
        """The token that must come next."""
        return self._forced[0] if self._forced else None

    def accept(self, token: int, text: str) -> None:
        # A grammar can overrule a forced token, as it does in the middle of a character.
        self._forced = self._forced[1:] if token == self.forced else ()
        if self._is_over:
            return
        if self._is_thinking:
            self._left -= 1
        self._read(self._recent + text)
        self._close_if_spent()

    def _read(self, text: str) -> None:
        budget = self._budget
        can_think_again = bool(budget.final_closing)
        while True:
            marker = budget.end if self._is_thinking else budget.start
            if not self._is_thinking and not can_think_again:  # Then thinking can only open the reply.
                text = text.lstrip()
                self._is_over = not marker.startswith(text[: len(marker)])
            _, found, rest = text.partition(marker)
            if self._is_over or not found:
                break
            text = rest
            self._is_thinking = not self._is_thinking
            if not self._is_thinking:
                self._was_closed = self._left <= 0
                self._is_over = not can_think_again
                if self._is_over:
                    return
        self._recent = text[-len(marker) :]

    def _close_if_spent(self) -> None:
        if self._is_thinking and self._left <= 0 and not self._forced:
            self._forced = self._budget.final_closing if self._was_closed else self._budget.closing
