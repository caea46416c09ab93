"""The requests of one call, packed."""

from array import array
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from elinvar.request.pooling import NO_SAMPLING, Pooling
from elinvar.request.request import Request


class PoolingBatch:
    """A list of requests that takes four bytes a token, and is pickled as fast as bytes are copied."""

    def __init__(self, pooling: Pooling, width: int) -> None:
        """`pooling` is what the requests share."""
        self.width = width
        """The floats in each result."""
        self.truncated = 0
        """How many of the inputs were cut short."""
        self._pooling = pooling
        self._tokens = array("i")
        self._bounds = array("q", [0])
        self._pair_starts = array("i")
        self._unpooled = array("i")

    def append(self, ids: Sequence[int], pair_start: int = 0, unpooled: int = 0) -> None:
        self._tokens.extend(ids)
        self._bounds.append(len(self._tokens))
        self._pair_starts.append(pair_start)
        self._unpooled.append(unpooled)

    def extend(self, other: "PoolingBatch") -> None:
        """Appends another's inputs. They get this one's pooling."""
        self.truncated += other.truncated
        for index in range(len(other)):
            self.append(other.prompt(index), other._pair_starts[index], other._unpooled[index])

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    def prompt(self, index: int) -> Sequence[int]:
        return self._tokens[self._bounds[index] : self._bounds[index + 1]]

    def __len__(self) -> int:
        return len(self._pair_starts)

    def __getitem__(self, index: int) -> Request:
        """`index` is not negative."""
        pooling = replace(self._pooling, pair_start=self._pair_starts[index], unpooled=self._unpooled[index])
        return Request(
            prompt=tuple(self.prompt(index)), params=NO_SAMPLING, seed=0, allow_empty=True, pooling=pooling
        )

    def __iter__(self) -> Iterator[Request]:
        return map(self.__getitem__, range(len(self)))
