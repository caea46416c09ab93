"""The prompt of a reranker that is a decoder: a query and a document, in a template."""

from collections import deque
from itertools import islice

from elinvar.errors import RequestError
from elinvar.text.chat.provenance import Provenance
from elinvar.text.chat.template import Hide, compile_template
from elinvar.text.control_tokens import ControlTokens
from elinvar.text.frames import Side, longest_first
from elinvar.text.slices import Span
from elinvar.text.tokenizer import Tokenizer


class PairTemplate:
    """Tokens can cross the edge of a text, so the prompt is always tokenized whole, and texts are cut."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template = compile_template(source, tokenizer.special_tokens)
        self._controls = ControlTokens(tokenizer, source)
        self._provenance = Provenance(self._controls)

    def encode(self, prompt: str, query: str, document: str, stop_after: int) -> list[int]:
        """As `Tokenizer.encode`. Only the template's own control tokens become tokens."""
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages += [{"role": "query", "content": query}, {"role": "document", "content": document}]

        def render(hide: Hide) -> str:
            try:
                return self._template.render(messages=hide(messages), add_generation_prompt=False)
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and can fail in any way.
                raise RequestError("documents", f"are refused by the model's template: {error}") from error

        return self._controls.encode(self._provenance.render(render), False, stop_after)

    def encode_truncated(self, prompt: str, query: str, document: str, limit: int, side: Side) -> list[int]:
        """The prompt with as much of both texts as fits. Empty if that leaves nothing of one."""
        query_spans = self._spans(query, limit, side)
        document_spans = self._spans(document, limit, side)
        room = limit
        while room >= 2:
            query_count, document_count = longest_first(len(query_spans), len(document_spans), room)
            kept_query = _cut(query, query_spans, query_count, side)
            kept_document = _cut(document, document_spans, document_count, side)
            ids = self.encode(prompt, kept_query, kept_document, stop_after=3 * limit)
            if len(ids) <= limit:
                return ids
            room = query_count + document_count - (len(ids) - limit)
        return []

    def start_of(self, text: str, count: int | None) -> str:
        """The text of the first `count` tokens, or of all."""
        return text if count is None else _cut(text, self._spans(text, count, "right"), count, "right")

    def _spans(self, text: str, count: int, side: Side) -> list[Span]:
        """The tokens that truncating to `count` keeps, and the nearest one that it drops."""
        literal = self._controls.literal(text)
        if side == "right":
            return list(islice(self._controls.spans(literal, False, enough=count), count + 1))
        return list(deque(self._controls.spans(literal, False), count + 1))


def _cut(text: str, spans: list[Span], count: int, side: Side) -> str:
    """A character that is partly in a dropped token is dropped whole."""
    if count >= len(spans):
        return text
    if side == "right":
        _, start, _ = spans[count]
        return text[:start]
    _, _, stop = spans[-count - 1]
    return text[stop:]
