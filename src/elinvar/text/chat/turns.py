"""The tokens with which a template begins and ends messages, learnt from a short chat."""

from collections.abc import Sequence

from elinvar.errors import RequestError
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.tokenizer import Tokenizer

_QUESTION, _ANSWER, _FOLLOW_UP = "90210", "90211", "90212"
_TELLING = 200
"""So many characters are taken to tell a message from the others."""
_CHAT = (
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
)


class Turns:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            asked, answered, followed = (template.render(_CHAT[:count], False) for count in (1, 2, 3))
            prompted = template.render(_CHAT[:1], True)
        except RequestError:
            asked = answered = followed = prompted = ""
        after_answer = self._after(answered, _ANSWER)
        between = followed.rpartition(_FOLLOW_UP)[0]
        before_follow_up = self._after(between, _ANSWER)
        self._generation_prompt = _added(self._after(asked, _QUESTION), self._after(prompted, _QUESTION))
        # The first closes the answer, if the template closes answers at all.
        user_opener = list(filter(tokenizer.is_control, before_follow_up))[bool(after_answer) :][:1]
        openers = filter(tokenizer.is_control, self._generation_prompt[:1] + user_opener)
        self._openers = {token: tokenizer.piece(token) or "" for token in openers}
        self._user_header = between[between.rfind(self._openers[user_opener[0]]) :] if user_opener else ""
        """What stands before a user's text."""

        ends = {
            *(after_answer or before_follow_up)[:1],
            *map(tokenizer.control_id, template.call_format.turn_ends),
        }
        formats = (template.call_format, template.thinking_format)
        ends -= {tokenizer.control_id(marker) for each in formats if each for marker in each.markers}
        self.end_ids = tuple(
            sorted(
                token
                for token in ends - tokenizer.end_ids
                if token is not None and tokenizer.is_control(token)
            )
        )
        """The tokens that end the assistant's turn, and that the model's configuration does not name."""

    def branch_points(self, prompt: Sequence[int], text: str, last_question: str) -> tuple[int, ...]:
        """Where a later request may part from the prompt, whose text is `text`.

        These are the starts of the user's first message, of the last, of the one after that (from where
        templates drop thinking), and of the generation prompt.
        """
        starts = [at for at, token in enumerate(prompt) if token in self._openers]
        points = set(starts[-1:])
        if self._generation_prompt and self._generation_prompt[0] not in self._openers:
            # It is plain text, whose first token may have merged with the text before it.
            points.add(len(prompt) - len(self._generation_prompt) - 1)
        if header := self._user_header:
            # A tool's result may have the user's header too, and the template may have trimmed the question.
            found = (
                text.rfind(header + begun[:_TELLING]) for begun in (last_question, last_question.strip(), "")
            )
            last = next((at for at in found if at >= 0), 0)
            for at, count in ((max(0, text.find(header)), 1), (last, 2)):
                # Counting from the end is right for a prompt that has lost its start, too.
                later = sum(text.count(opener, at) for opener in self._openers.values())
                points.update(starts[max(0, len(starts) - later) :][:count])
        return tuple(sorted(at for at in points if at > 0))

    def _after(self, prompt: str, text: str) -> list[int]:
        """The tokens that follow a text, from the first that is not whitespace."""
        _, found, rest = prompt.rpartition(text)
        ids = self._tokenizer.encode(rest if found else "", add_special_tokens=False)
        while ids and not self._tokenizer.token_bytes(ids[0]).strip():
            del ids[0]
        return ids


def _added(before: list[int], after: list[int]) -> list[int]:
    """What follows the start that they share."""
    shared = next(
        (at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), len(before)
    )
    return after[shared:]
