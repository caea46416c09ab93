"""Pairs of a query and a document, as requests for their scores."""

from collections.abc import Iterator, Sequence
from itertools import repeat

from elinvar.errors import RequestError
from elinvar.frontend.fields import clients_name
from elinvar.frontend.input_limits import InputLimits
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.options import PairOptions
from elinvar.frontend.pooling.pair_template import PairTemplate
from elinvar.frontend.pooling.texts import BatchBuilder, encode_each, item_field
from elinvar.request.events import EngineInfo
from elinvar.request.pooling import Pooling
from elinvar.sampling import checks
from elinvar.text.control_tokens import ControlTokens
from elinvar.text.frames import Frame, longest_first, truncated
from elinvar.text.tokenizer import Tokenizer

_WITH_QUERY = " with its query"


class PairInputs:
    """Makes the requests of one call. A text that spells a control token stays text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        form: PairTemplate | ControlTokens,
        info: EngineInfo,
        limits: InputLimits | None,
        options: PairOptions,
    ) -> None:
        """`form` is the model's template, or else the control tokens of the tokenizer's own pairs."""
        assert info.pooling
        self._tokenizer = tokenizer
        self._form = form
        self._has_token_types = info.pooling.has_token_types
        self._options = options
        for name in ("max_query_tokens", "max_document_tokens"):
            if (count := getattr(options, name)) is not None:
                checks.integer(name, count, 1)
        sigmoid = info.pooling.sigmoid if options.sigmoid is None else options.sigmoid
        self._builder = BatchBuilder(info, limits, options, Pooling(sigmoid=sigmoid))

    def requests(self, query: object, documents: object) -> PoolingBatch:
        """`query` is one text for all documents, or a list with one for each."""
        documents = self._checked("documents", documents)
        if isinstance(query, list):
            queries = self._checked("query", query)
        else:
            queries = [self._builder.check_text("query", query)]
        check_pairing(len(queries), len(documents))
        if isinstance(self._form, PairTemplate):
            self._add_templated(self._form, queries, documents)
        else:
            self._add_framed(self._form, queries, documents)
        return self._builder.batch

    def _checked(self, field: str, given: object) -> list[str]:
        texts = checks.items(field, given)
        self._builder.check_count(field, len(texts))
        return [self._builder.check_text(item_field(field, index), text) for index, text in enumerate(texts)]

    def _add_framed(self, controls: ControlTokens, queries: list[str], documents: list[str]) -> None:
        builder = self._builder
        options = self._options
        frame = Frame.of_pair(self._tokenizer)
        room = builder.limit - frame.size
        firsts = self._literal_ids(controls, queries, builder.prompt)
        if len(queries) == 1:
            firsts = repeat(next(firsts))
        seconds = self._literal_ids(controls, documents, "")
        for index, (query_ids, document_ids) in enumerate(zip(firsts, seconds, strict=False)):
            field = item_field("documents", index)
            first = query_ids[: options.max_query_tokens]
            second = document_ids[: options.max_document_tokens]
            if len(first) + len(second) > room:
                if not options.truncate:
                    characters = len(builder.prompt) + len(queries[index % len(queries)])
                    length = frame.size + len(first) + len(second)
                    raise builder.too_long(field, length, max(characters, len(documents[index])), _WITH_QUERY)
                if room < 2:
                    raise builder.no_room(field)
                first_count, second_count = longest_first(len(first), len(second), room)
                first = truncated(first, first_count, options.truncate)
                second = truncated(second, second_count, options.truncate)
            if len(first) < len(query_ids) or len(second) < len(document_ids):
                builder.batch.truncated += 1
            pair_start = 0
            if self._has_token_types and frame.second_type_at is not None:
                pair_start = len(frame.before) + len(first) + frame.second_type_at
            builder.add(field, [*frame.before, *first, *frame.between, *second, *frame.after], pair_start)

    def _literal_ids(self, controls: ControlTokens, texts: Sequence[str], prompt: str) -> Iterator[list[int]]:
        enough = self._builder.enough
        encoded = encode_each(self._tokenizer, (prompt + text for text in texts), enough)
        for text, ids in zip(texts, encoded, strict=True):
            if controls.has_structure(ids):
                ids = controls.encode(controls.literal(prompt + text), False, enough)
            yield ids

    def _add_templated(self, template: PairTemplate, queries: list[str], documents: list[str]) -> None:
        builder = self._builder
        options = self._options
        kept_queries = [template.start_of(query, options.max_query_tokens) for query in queries]
        for index, whole_document in enumerate(documents):
            field = item_field("documents", index)
            query = kept_queries[index % len(queries)]
            document = template.start_of(whole_document, options.max_document_tokens)
            ids = template.encode(builder.prompt, query, document, stop_after=builder.limit)
            if (
                len(ids) > builder.limit
                or query != queries[index % len(queries)]
                or document != whole_document
            ):
                builder.batch.truncated += 1
            if len(ids) > builder.limit:
                if not options.truncate:
                    characters = len(builder.prompt) + len(query) + len(document)
                    raise builder.too_long(field, len(ids), characters, _WITH_QUERY)
                ids = template.encode_truncated(
                    builder.prompt, query, document, builder.limit, options.truncate
                )
                if not ids:
                    raise builder.no_room(field)
            builder.add(field, ids)


def check_pairing(queries: int, documents: int) -> None:
    if queries not in (1, documents):
        raise RequestError(
            "query", f"must be one text, or one for each of the {documents} in {clients_name('documents')}"
        )
