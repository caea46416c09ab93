"""The arguments and the results of `embed` and `rerank`, which `LLM` and `AsyncLLM` share."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from elinvar.errors import RequestError
from elinvar.frontend.inputs import InputProcessor
from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.embedding import as_inputs
from elinvar.frontend.pooling.options import EmbedOptions, PairOptions
from elinvar.frontend.pooling.results import Floats, ranking
from elinvar.request.outputs import RerankOutput
from elinvar.sampling import checks
from elinvar.text.frames import Side

Truncate: TypeAlias = bool | Literal["left", "right"]

_HINT = "pass truncate=True to keep its start"


class EmbedCall:
    """It copies its arguments at once, and `requests` does the slow work."""

    def __init__(
        self,
        texts: object,
        prompt_name: str | None,
        prompt: str | None,
        dimensions: int | None,
        normalize: bool | None,
        truncate: Truncate,
    ) -> None:
        self._inputs, self._is_single = as_inputs("texts", texts)
        self._options = EmbedOptions(
            prompt=prompt,
            prompt_name=prompt_name,
            dimensions=dimensions,
            normalize=normalize,
            truncate=_side(truncate),
            truncation_hint=_HINT,
        )

    def requests(self, processor: InputProcessor) -> PoolingBatch:
        return processor.embeddings(self._inputs[0] if self._is_single else self._inputs, self._options)

    def result(self, rows: Floats) -> Floats:
        return rows[0] if self._is_single else rows


class RerankCall:
    """As `EmbedCall`."""

    def __init__(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int | None,
        prompt_name: str | None,
        prompt: str | None,
        raw_scores: bool | None,
        truncate: Truncate,
    ) -> None:
        self._query = checks.text("query", query)
        self._documents = checks.items("documents", documents)
        self._top_n = None if top_n is None else checks.integer("top_n", top_n, 1)
        self._options = PairOptions(
            prompt=prompt,
            prompt_name=prompt_name,
            sigmoid=None if raw_scores is None else not checks.flag("raw_scores", raw_scores),
            truncate=_side(truncate),
            truncation_hint=_HINT,
        )

    def requests(self, processor: InputProcessor) -> PoolingBatch:
        return processor.pairs(self._query, self._documents, self._options)

    def result(self, rows: Floats) -> list[RerankOutput]:
        return [
            RerankOutput(index=index, score=float(rows[index, 0]), document=self._documents[index])
            for index in ranking(rows, self._top_n)
        ]


def _side(truncate: Truncate) -> Side | None:
    if isinstance(truncate, bool):
        return "right" if truncate else None
    if truncate not in ("left", "right"):
        raise RequestError("truncate", 'must be True, False, "left" or "right"')
    return truncate
