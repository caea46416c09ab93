"""A step's spans, as the lists that the kernels read.

A batch may be padded to a larger shape. Real rows, outputs and spans come first. A row of padding has
position -1, and every other word of padding is 0.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from elinvar.backend.base import BASE, AheadSpans, Ids, Span
from elinvar.backend.cuda.kernels import spans as span_words
from elinvar.backend.cuda.staging import aligned


class BatchShape(NamedTuple):
    """A batch's sizes, which decide every launch's grid and the address of every list.

    If `rows == spans`, span i has at most row i. Otherwise only the lists tell what is padding.
    """

    rows: int
    outputs: int
    spans: int

    @property
    def is_decoding(self) -> bool:
        return self.rows == self.outputs == self.spans

    def holds(self, other: "BatchShape") -> bool:
        return self.rows >= other.rows and self.outputs >= other.outputs and self.spans >= other.spans


class BatchLists(NamedTuple):
    """Views of one array of integers, on the host or on the device."""

    tokens: Any
    positions: Any
    """-1 in a row that is padding."""
    output_rows: Any
    spans: Any
    """The words of kernels/spans.py for each span, in the order of their rows."""
    table_starts: list[Any]
    """For each cache group, where each row's block table starts in `tables`."""
    tables: Any
    """Last, since its size varies."""

    @classmethod
    def within(cls, words: Any, shape: BatchShape, groups: int) -> "BatchLists":
        sizes = _sizes(shape, groups)
        starts = list(itertools.accumulate(map(aligned, sizes), initial=0))
        tokens, positions, output_rows, spans, *table_starts = (
            words[start : start + max(1, size)] for start, size in zip(starts, sizes, strict=False)
        )
        return cls(tokens, positions, output_rows, spans, table_starts, words[starts[-1] :])


class Tables(NamedTuple):
    """One cache group's block tables, end to end."""

    blocks: Ids
    lengths: Ids


class Extras(NamedTuple):
    """The fields that most spans leave as they are."""

    checkpoints: Ids
    checkpoint_counts: Ids
    drafts: Ids
    pair_starts: Ids
    unpooled: Ids


class Columns(NamedTuple):
    """The fields of a batch's spans, each as an array, since Python's work for each span is costly."""

    shape: BatchShape
    tokens: Ids
    counts: Ids
    positions: Ids
    outputs: Ids
    tables: Sequence[list[list[int]]]
    extras: Extras | None
    """None if no span has any."""

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Columns":
        if not spans:
            raise ValueError("a batch needs a span")
        tokens, positions, outputs, tables, checkpoints, *numbers, variants = zip(*spans, strict=True)
        if variants.count(BASE) < len(variants):
            raise ValueError("the CUDA back end runs neither adapters nor updated weights")
        extras = None
        if any(checkpoints) or any(map(any, numbers)):
            extras = Extras(*joined(checkpoints), *map(as_words, numbers))
        flat, counts = joined(tokens)
        shape = BatchShape(len(flat), sum(outputs), len(spans))
        return cls(shape, flat, counts, as_words(positions), as_words(outputs), tables, extras)

    @classmethod
    def ahead(cls, spans: AheadSpans) -> "Columns":
        """Its tokens are their sources."""
        rows = len(spans.sources)
        ones = np.ones(rows, np.int32)
        shape = BatchShape(rows, rows, rows)
        return cls(shape, as_words(spans.sources), ones, as_words(spans.positions), ones, spans.tables, None)


def count_words(shape: BatchShape, groups: int, table_words: int) -> int:
    return sum(map(aligned, _sizes(shape, groups))) + aligned(table_words)


def padding(shape: BatchShape, groups: int, table_words: int = 0) -> Ids:
    """The words of a batch that is only padding, and so touches no cache or state."""
    words = np.zeros(count_words(shape, groups, table_words), np.int32)
    positions = aligned(shape.rows)
    words[positions : positions + shape.rows] = -1
    return words


def arrange(columns: Columns, tables: Sequence[Tables], shape: BatchShape) -> Ids:
    """The words of a batch, padded to `shape`."""
    rows, outputs, spans = columns.shape
    counts = columns.counts
    extras = columns.extras
    end = len(extras.checkpoints) if extras else 0
    words = padding(shape, len(tables), end + sum(len(group.blocks) for group in tables))
    lists = BatchLists.within(words, shape, len(tables))
    lists.tokens[:rows] = columns.tokens
    if columns.shape.is_decoding:
        first_rows = lists.output_rows[:outputs] = np.arange(rows, dtype=np.int32)
        lists.positions[:rows] = columns.positions
    else:
        first_rows = starts_of(counts)
        lists.output_rows[:outputs] = _runs(first_rows + counts - columns.outputs, columns.outputs, outputs)
        lists.positions[:rows] = _runs(columns.positions, counts, rows)

    fields = lists.spans.reshape(shape.spans, -1)[:spans].T
    fields[span_words.FIRST_ROW.value] = first_rows
    fields[span_words.COUNT.value] = counts
    fields[span_words.POSITION.value] = columns.positions
    if extras:
        fields[span_words.DRAFTS.value] = extras.drafts
        fields[span_words.CHECKPOINTS.value] = starts_of(extras.checkpoint_counts)
        fields[span_words.CHECKPOINT_COUNT.value] = extras.checkpoint_counts
        fields[span_words.PAIR_START.value] = extras.pair_starts
        fields[span_words.UNPOOLED.value] = extras.unpooled
        lists.tables[:end] = extras.checkpoints

    for (blocks, lengths), table_starts in zip(tables, lists.table_starts, strict=True):
        starts = end + starts_of(lengths)
        table_starts[:rows] = starts if rows == spans else starts.repeat(counts)
        lists.tables[end : end + len(blocks)] = blocks
        end += len(blocks)
    return words


def joined(lists: Sequence[Sequence[int]]) -> tuple[Ids, Ids]:
    """Their items, end to end, and their lengths."""
    return as_words(list(itertools.chain.from_iterable(lists))), as_words(list(map(len, lists)))


def as_words(values: Sequence[int]) -> Ids:
    """`struct` converts three times as fast as NumPy does."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)


def starts_of(lengths: Ids) -> Ids:
    """Where runs of these lengths start, if they lie end to end."""
    starts: Ids = lengths.cumsum(dtype=np.int32) - lengths
    return starts


def _runs(firsts: Ids, lengths: Ids, total: int) -> Ids:
    """For each of `firsts`, so many consecutive integers from it on."""
    runs: Ids = np.arange(total, dtype=np.int32)
    runs += (firsts - starts_of(lengths)).repeat(lengths)
    return runs


def _sizes(shape: BatchShape, groups: int) -> list[int]:
    rows, outputs, spans = shape
    return [rows, rows, outputs, spans * span_words.WORDS.value, *[rows] * groups]
