"""A step's spans, as the lists that the kernels read.

A batch may be padded to a larger shape. Real rows, outputs and spans come first. A row of padding has
position -1, and every other word of padding is 0.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from elinvar.backend.base import Ids, Span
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


class Columns:
    """The fields of a batch's spans, each as an array. Python's work for each span is the step's cost."""

    def __init__(self, spans: Sequence[Span]) -> None:
        if not spans:
            raise ValueError("a batch needs a span")
        tokens, positions, outputs, tables, checkpoints, drafts, pair_starts, unpooled = zip(
            *spans, strict=True
        )
        self.tokens = as_words(list(itertools.chain.from_iterable(tokens)))
        is_one_each = len(self.tokens) == len(spans) and all(tokens)
        self.counts = np.ones(len(spans), np.int32) if is_one_each else as_words(list(map(len, tokens)))
        self.positions = as_words(positions)
        self.outputs = as_words(outputs)
        self.tables: Sequence[list[list[int]]] = tables
        self.checkpoints = as_words(
            list(itertools.chain.from_iterable(checkpoints)) if any(checkpoints) else ()
        )
        self.checkpoint_counts = _mostly_zeros(list(map(len, checkpoints)))
        self.drafts = _mostly_zeros(drafts)
        self.pair_starts = _mostly_zeros(pair_starts)
        self.unpooled = _mostly_zeros(unpooled)
        self.shape = BatchShape(len(self.tokens), sum(outputs), len(spans))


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
    first_rows = starts_of(counts)
    end = len(columns.checkpoints)
    words = padding(shape, len(tables), end + sum(len(group.blocks) for group in tables))
    lists = BatchLists.within(words, shape, len(tables))
    lists.tokens[:rows] = columns.tokens
    lists.positions[:rows] = _runs(columns.positions, counts, rows)
    lists.output_rows[:outputs] = _runs(first_rows + counts - columns.outputs, columns.outputs, outputs)

    fields = lists.spans.reshape(shape.spans, -1)[:spans].T
    fields[span_words.FIRST_ROW.value] = first_rows
    fields[span_words.COUNT.value] = counts
    fields[span_words.POSITION.value] = columns.positions
    fields[span_words.DRAFTS.value] = columns.drafts
    fields[span_words.CHECKPOINTS.value] = starts_of(columns.checkpoint_counts)
    fields[span_words.CHECKPOINT_COUNT.value] = columns.checkpoint_counts
    fields[span_words.PAIR_START.value] = columns.pair_starts
    fields[span_words.UNPOOLED.value] = columns.unpooled

    lists.tables[:end] = columns.checkpoints
    for (blocks, lengths), table_starts in zip(tables, lists.table_starts, strict=True):
        table_starts[:rows] = (end + starts_of(lengths)).repeat(counts)
        lists.tables[end : end + len(blocks)] = blocks
        end += len(blocks)
    return words


def as_words(values: Sequence[int]) -> Ids:
    return np.fromiter(values, np.int32, len(values))


def starts_of(lengths: Ids) -> Ids:
    """Where runs of these lengths start, if they lie end to end."""
    starts: Ids = lengths.cumsum(dtype=np.int32) - lengths
    return starts


def _runs(firsts: Ids, lengths: Ids, total: int) -> Ids:
    """For each of `firsts`, so many consecutive integers from it on."""
    runs: Ids = np.arange(total, dtype=np.int32)
    runs += (firsts - starts_of(lengths)).repeat(lengths)
    return runs


def _mostly_zeros(values: Sequence[int]) -> Ids:
    return as_words(values) if any(values) else np.zeros(len(values), np.int32)


def _sizes(shape: BatchShape, groups: int) -> list[int]:
    rows, outputs, spans = shape
    return [rows, rows, outputs, spans * span_words.WORDS.value, *[rows] * groups]
