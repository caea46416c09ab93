"""A step's spans, as the lists that the kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from elinvar.backend.base import BLOCK_SIZE, Span, first_visible_block
from elinvar.backend.cuda.kernels.attention import SPLIT

_LARGEST_GRAPH = 256


class BatchShape(NamedTuple):
    """A batch's sizes, which decide every launch's grid and the address of every list."""

    rows: int
    outputs: int
    spans: int
    tiles: int
    splits: int


class BatchLists(NamedTuple):
    """Lists of integers on the host, or their copies on the device."""

    tokens: Any
    positions: Any
    """-1 in a row that is padding."""
    output_rows: Any
    spans: Any
    """The words of kernels/spans.py for each span, in the order of their rows."""
    tiles: Any
    """For attention: the first row and the number of tokens of each."""
    table_starts: list[Any]
    """For each cache group, where each row's block table starts in `tables`."""
    tables: Any
    """Last, since its size varies."""

    def flatten(self) -> list[Any]:
        return [
            self.tokens,
            self.positions,
            self.output_rows,
            self.spans,
            self.tiles,
            *self.table_starts,
            self.tables,
        ]

    @classmethod
    def unflatten(cls, lists: Sequence[Any]) -> "BatchLists":
        tokens, positions, output_rows, spans, tiles, *table_starts, tables = lists
        return cls(tokens, positions, output_rows, spans, tiles, table_starts, tables)


class TableLimits(NamedTuple):
    """What one cache group asks of a block table."""

    blocks: int
    windows: set[int]
    """Of the group's layers. A group without layers reads no table."""

    def check(self, table: list[int], start: int, end: int) -> None:
        if not self.windows:
            return
        if end > len(table) * BLOCK_SIZE:
            raise ValueError("a span has too few blocks")
        visible = table[min(first_visible_block(start, window) for window in self.windows) :]
        if min(visible) < 0 or max(visible) >= self.blocks:
            raise ValueError("a block index is outside the cache")


class Limits(NamedTuple):
    """What a program asks of spans, so that no kernel reads outside a table or a pool."""

    vocabulary: int
    positions: int
    tables: list[TableLimits]

    def check(self, spans: Sequence[Span]) -> None:
        if not spans:
            raise ValueError("a batch needs a span")
        for tokens, position, outputs, tables, *_ in spans:
            end = position + len(tokens)
            if not 0 <= position < end <= self.positions:
                raise ValueError("a span needs tokens, at positions that the model has")
            if not 0 <= outputs <= len(tokens):
                raise ValueError("a span has more outputs than tokens")
            if min(tokens) < 0 or max(tokens) >= self.vocabulary:
                raise ValueError("a token id is outside the vocabulary")
            if len(tables) != len(self.tables):
                raise ValueError("a span needs one block table for each cache group")
            for table, limits in zip(tables, self.tables, strict=True):
                limits.check(table, position, end)


def is_decoding(spans: Sequence[Span]) -> bool:
    return len(spans) <= _LARGEST_GRAPH and all(len(span.tokens) == span.outputs == 1 for span in spans)


def arrange(spans: Sequence[Span], tile_tokens: int) -> tuple[BatchShape, BatchLists]:
    """Lays spans out as lists. Decode steps are padded to a few shapes, each of which gets a CUDA graph."""
    lists = BatchLists([], [], [], [], [], [[] for _ in spans[0].tables], [])
    for tokens, position, outputs, tables, checkpoints, drafts, *pooling in spans:
        first = len(lists.tokens)
        count = len(tokens)
        lists.spans.extend((first, count, position, drafts, len(lists.tables), len(checkpoints), *pooling))
        lists.tables.extend(checkpoints)
        lists.tokens.extend(tokens)
        lists.positions.extend(range(position, position + count))
        lists.output_rows.extend(range(first + count - outputs, first + count))
        for token in range(0, count, tile_tokens):
            lists.tiles.extend((first + token, min(tile_tokens, count - token)))
        for table, starts in zip(tables, lists.table_starts, strict=True):
            starts.extend([len(lists.tables)] * count)
            lists.tables.extend(table)
    splits = max(lists.positions) // SPLIT.value + 1
    if is_decoding(spans):
        splits = _power_of_two(splits)
        spare = _power_of_two(len(spans)) - len(spans)
        lists.positions.extend([-1] * spare)
        lists.tiles.extend([0, 0] * spare)
        lists.spans.extend([0] * 8 * spare)
        for words in (lists.tokens, lists.output_rows, *lists.table_starts):
            words.extend([0] * spare)
    return BatchShape(
        len(lists.tokens), len(lists.output_rows), len(lists.spans) // 8, len(lists.tiles) // 2, splits
    ), lists


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
