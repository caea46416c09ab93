"""The work of one step."""

import bisect
import itertools
from dataclasses import dataclass, field

from elinvar.backend.base import Span
from elinvar.engine.cache.manager import BlockCopy
from elinvar.engine.sequence import Sequence


@dataclass(slots=True, eq=False)
class ScheduledChunk:
    """`count` tokens of a sequence from `start` on, and then a draft of the tokens after them."""

    sequence: Sequence
    start: int
    count: int
    draft: list[int] = field(default_factory=list)
    accepted: int = 0
    """How many of the draft's tokens have proved right so far."""
    _row_offset: int = 0

    @property
    def end(self) -> int:
        """The position after its last token that belongs to the sequence."""
        return self.start + self.count + self.accepted

    @property
    def reaches_end(self) -> bool:
        """Whether the step has the logits that decide the sequence's next token."""
        return self.end == self.sequence.tokens.length

    def row(self, position: int) -> int:
        """The step's row of logits for a position at or after the sequence's `first_output`."""
        return position + self._row_offset

    def span(self, first_row: int) -> Span:
        """What the model runs. Its rows of logits are numbered from `first_row`."""
        sequence = self.sequence
        end = self.end
        first_output = min(end, max(self.start, sequence.first_output))
        self._row_offset = first_row - first_output
        tokens = sequence.tokens[self.start : end] + self.draft
        outputs = end - first_output + len(self.draft)
        if pooling := sequence.pooling:
            return Span(tokens, 0, outputs, [], pair_start=pooling.pair_start, unpooled=pooling.unpooled)
        return Span(tokens, self.start, outputs, sequence.tables, sequence.checkpoints, len(self.draft))


class Batch:
    is_launched = False
    """Whether its pass is on the device already."""

    def __init__(self, chunks: list[ScheduledChunk], copies: list[BlockCopy]) -> None:
        self.chunks = chunks
        self.copies = copies
        """To be made in order, before the spans run unless they are launched already."""
        self.spans: list[Span] = []
        rows = 0
        for chunk in chunks:
            span = chunk.span(rows)
            self.spans.append(span)
            rows += span.outputs

    def owners(self, tokens: list[int]) -> list[ScheduledChunk]:
        """The chunks of tokens that are numbered through the batch. Drafted tokens have no owner yet."""
        starts = list(itertools.accumulate((len(span.tokens) for span in self.spans), initial=0))
        owners = []
        for token in tokens:
            index = bisect.bisect(starts, token) - 1
            if token - starts[index] < self.chunks[index].count:
                owners.append(self.chunks[index])
        return owners


class AheadBatch(Batch):
    """A decode step that is launched before its tokens are known. Chunk i has row i."""

    is_launched = True

    def __init__(self) -> None:
        super().__init__([], [])
        self._by_row = self.chunks

    def add(self, sequence: Sequence, position: int, tables: list[list[int]], source: int) -> None:
        """`source` is the index of the request that samples the token at `position`."""
        chunks = self.chunks
        chunks.append(ScheduledChunk(sequence, position, 1, [], 0, len(chunks) - position))
        self.spans.append(tuple.__new__(Span, ([source], position, 1, tables, (), 0, 0, 0)))

    def keep(self, chunks: list[ScheduledChunk]) -> None:
        """The rows of its other chunks go unread."""
        self.chunks = chunks

    def owners(self, tokens: list[int]) -> list[ScheduledChunk]:
        return [self._by_row[row] for row in tokens if self._by_row[row] in self.chunks]
