"""Where a chat's messages begin in its tokens, found without a render for each message."""

from collections.abc import Sequence
from os.path import commonprefix

from elinvar.errors import RequestError
from elinvar.text.chat.template import ChatTemplate
from elinvar.text.tokenizer import Tokenizer

_CHAT = (
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three"},
)


class Turns:
    """The tokens with which a template opens messages, learnt from a short chat."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        try:
            asked, answered, again = (template.render(_CHAT[:count], False) for count in (1, 2, 3))
            prompted = template.render(_CHAT[:1], True)
        except RequestError:
            asked = answered = again = prompted = ""
        generation_prompt = tokenizer.encode(_added(asked, prompted), add_special_tokens=False)
        user_message = tokenizer.encode(_added(answered, again), add_special_tokens=False)
        # A template may rewrite the last answer once another message follows, so look back from the text.
        before_user = again[: again.rfind("Three")].rpartition("Two")[2]
        controls = [token for token in tokenizer.encode(before_user, False) if tokenizer.is_control(token)]
        firsts = generation_prompt[:1] + (user_message[:1] if again.startswith(answered) else controls[1:2])
        self._openers = frozenset(filter(tokenizer.is_control, firsts))
        self._generation_prompt = generation_prompt

    def branch_points(self, prompt: Sequence[int]) -> tuple[int, ...]:
        points = {at for at, token in enumerate(prompt) if token in self._openers}
        if self._generation_prompt and self._generation_prompt[0] not in self._openers:
            # It is plain text, whose first token may have merged with the text before it.
            points.add(len(prompt) - len(self._generation_prompt) - 1)
        return tuple(sorted(at for at in points if at > 0))


def _added(before: str, after: str) -> str:
    return after[len(commonprefix([before, after])) :].lstrip()
