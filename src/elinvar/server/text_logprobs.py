"""Tells which of a reply's tokens make up its text, as opposed to its thinking, calls and markers."""

from collections.abc import Iterator

from elinvar.frontend.answers import Sample
from elinvar.request.events import Logprob
from elinvar.request.request import Request
from elinvar.text.chat.reply import Piece
from elinvar.text.detokenizer import Detokenizer
from elinvar.text.tokenizer import Tokenizer


class TextLogprobs:
    """Holds the tokens whose text the reply's parser has not given out yet."""

    def __init__(self) -> None:
        self._pending: list[tuple[Logprob, str]] = []

    def add(self, logprob: Logprob, text: str) -> None:
        self._pending.append((logprob, text))

    def take(self, piece: Piece) -> list[Logprob]:
        """The tokens of a piece that the parser has just given out, if it is text. Each is taken once."""
        if piece.kind != "text":
            del self._pending[:-1]  # The last token may also begin some text.
            return []
        # A piece that is not found begins in a token that went with the piece before.
        start = max("".join(text for _, text in self._pending).rfind(piece.text), 0)
        taken = []
        position = 0
        used = 0
        for logprob, text in self._pending:
            if position >= start + len(piece.text):
                break
            used += 1
            # A token without text holds the first bytes of the next one's.
            if position + max(len(text), 1) > start:
                taken.append(logprob)
            position += len(text)
        del self._pending[:used]
        return taken


def token_texts(tokenizer: Tokenizer, request: Request, sample: Sample) -> Iterator[str]:
    """A whole sample's text, cut into that of each token."""
    detokenizer = Detokenizer(
        tokenizer, request.params.skip_special_tokens, request.prompt, request.shown_ids
    )
    text = sample.text
    start = 0
    for token in sample.token_ids[:-1]:
        end = start + len(detokenizer.push(token))
        yield text[start:end]
        start = end
    yield text[start:]
