"""What a reader gives its route: the requests, and how their results become a reply."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import msgspec

from elinvar.frontend.pooling.batch import PoolingBatch
from elinvar.frontend.pooling.results import Floats, ranking
from elinvar.server.preparation.served_model import ServedModel
from elinvar.server.serializing import Json, LazyList, encode


@dataclass(frozen=True)
class Prepared(ABC):
    PROTOCOL: ClassVar[str]
    """The label of its metrics."""

    batch: PoolingBatch

    @abstractmethod
    def reply(self, model: ServedModel, rows: Floats, reply_id: str) -> object:
        """The reply, for `json_pieces`. A float32 is written as the double that equals it."""

    def envelope(self, model: ServedModel, reply_id: str) -> Json:
        """The fields of every reply that is an object."""
        return {
            "id": reply_id,
            "object": "list",
            "model": model.name,
            "system_fingerprint": model.info.fingerprint,
            "usage": {"prompt_tokens": self.batch.tokens, "total_tokens": self.batch.tokens},
        }


class Documents:
    """The JSON of the documents that a reply repeats, in one buffer."""

    def __init__(self, served: ServedModel, documents: Iterable[object]) -> None:
        self._data = bytearray()
        self._bounds = array("q", [0])
        for document in documents:
            self._data += encode(document)
            self._bounds.append(len(self._data))
        served.spend(2 * len(self._data))  # The server gets a copy.

    def __getitem__(self, index: int) -> msgspec.Raw:
        return msgspec.Raw(self._data[self._bounds[index] : self._bounds[index + 1]])


def ranked(
    rows: Floats, top_n: int | None, score_key: str, documents: Documents | None, document_key: str
) -> LazyList:
    """The best documents, each with its index and its score."""
    order = ranking(rows, top_n)

    def results() -> Iterator[Json]:
        for index in order:
            result = {"index": index, score_key: float(rows[index, 0])}
            yield result if documents is None else result | {document_key: documents[index]}

    return LazyList(results())
