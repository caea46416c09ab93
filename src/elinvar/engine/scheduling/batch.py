"""The work of one step."""

import bisect
import itertools
import operator
from collections.abc import Container
from typing import TypeAlias

from elinvar.backend.base import SampleRequest, Span
from elinvar.engine.cache.manager import BlockCopy
from elinvar.engine.sequence import Sequence

_NO_DRAFT: list[int] = []
"""A draft is replaced, and never changed."""


class ScheduledChunk:
    """`count` tokens of a sequence from `start` on, and then a draft of the tokens after them."""

    __slots__ = ("count", "draft", "end", "row_offset", "sequence", "start")

    def __init__(self, sequence: Sequence, start: int, count: int, row_offset: int = 0) -> None:
        self.sequence = sequence
        self.start = start
        self.count = count
        self.end = start + count
        """The position after its last token that belongs to the sequence."""
        self.draft = _NO_DRAFT
        self.row_offset = row_offset

    @property
    def accepted(self) -> int:
        """How many of the draft's tokens have proved right so far."""
        return self.end - self.start - self.count

    @property
    def reaches_end(self) -> bool:
        """Whether the step has the logits that decide the sequence's next token."""
        return self.end == self.sequence.tokens.length

    def row(self, position: int) -> int:
        """The step's row of logits for a position at or after the sequence's `first_output`."""
        return position + self.row_offset

    def span(self, first_row: int) -> Span:
        """What the model runs. Its rows of logits are numbered from `first_row`."""
        sequence = self.sequence
        end = self.end
        first_output = min(end, max(self.start, sequence.first_output))
        self.row_offset = first_row - first_output
        tokens = sequence.tokens[self.start : end] + self.draft
        outputs = end - first_output + len(self.draft)
        if pooling := sequence.pooling:
            return Span(tokens, 0, outputs, [], pair_start=pooling.pair_start, unpooled=pooling.unpooled)
        drafts = len(self.draft)
        return Span(
            tokens, self.start, outputs, sequence.tables, sequence.checkpoints, drafts, 0, 0, sequence.variant
        )


Readouts: TypeAlias = dict[ScheduledChunk, list[SampleRequest]]
"""What the jobs want from each chunk's logits."""


class Batch:
    is_launched = False
    """Whether its pass is on the device already."""
    repeats = 0
    """How many further steps it can serve."""
    readouts: Readouts | None = None
    """If it is repeated, those of its first step. Only their positions are out of date."""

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

    def by_weights(self) -> list["Batch"]:
        """A batch for each set of weights, of which there are several while sequences outlast an update."""
        groups: dict[str, list[ScheduledChunk]] = {}
        for chunk in self.chunks:
            groups.setdefault(chunk.sequence.variant.weights, []).append(chunk)
        if len(groups) == 1:
            return [self]
        first, *others = groups.values()
        return [Batch(first, self.copies), *(Batch(chunks, []) for chunks in others)]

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
    """A decode step that is launched before its tokens are known, and so has no `spans`.

    While its sequences are all steady and none ends, it is used for step after step.
    """

    is_launched = True

    def __init__(self, sequences: list[Sequence], positions: list[int]) -> None:
        super().__init__([], [])
        self.sequences = sequences
        self.positions = positions
        """Of the last pass that was launched for it."""
        offsets = map(operator.sub, itertools.count(), positions)
        self._by_row = list(map(ScheduledChunk, sequences, positions, itertools.repeat(1), offsets))
        if all(sequence.is_steady() for sequence in sequences):
            self.repeats = (
                min(each.max_length - at for each, at in zip(sequences, positions, strict=True)) - 2
            )

    def begin(self, running: Container[Sequence]) -> None:
        """Its chunks are those whose sequences have taken their tokens. The other rows go unread."""
        if self.chunks:
            self.repeats -= 1
            for chunk in self.chunks:
                chunk.start = chunk.end
                chunk.end += 1
                chunk.row_offset -= 1
        self.chunks = [
            chunk
            for chunk in self._by_row
            if chunk.sequence.tokens.length == chunk.end and chunk.sequence in running
        ]
        if len(self.chunks) < len(self._by_row):
            self.repeats = 0
            self.readouts = None

    def owners(self, tokens: list[int]) -> list[ScheduledChunk]:
        return [self._by_row[row] for row in tokens if self._by_row[row] in self.chunks]
