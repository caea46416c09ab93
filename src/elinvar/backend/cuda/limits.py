"""What a program asks of spans, so that no kernel reads outside a table or a pool."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from elinvar.backend.base import BLOCK_SIZE, GroupShape, Ids, StateShape
from elinvar.backend.cuda.batch import Columns, Extras, Tables, as_words, joined, starts_of
from elinvar.backend.cuda.table_packer import TablePacker
from elinvar.backend.graph import Graph

_UNLIMITED = 1 << 24
_NO_SUCH_POSITION = "a span needs tokens, at positions that the model has"


class Limits:
    """The checks of csrc/runtime/program.cpp, with the same messages."""

    def __init__(self, graph: Graph, shapes: Sequence[GroupShape], blocks: Sequence[int]) -> None:
        embeddings = [node.attributes for node in graph.find("embed")]
        self.vocabulary: int = min((embed["table"].outputs for embed in embeddings), default=_UNLIMITED)
        self._positions = min(
            (
                embed["positions"].outputs - embed.get("first_position", 0)
                for embed in embeddings
                if embed["positions"]
            ),
            default=_UNLIMITED,
        )
        self.takes_whole_texts = bool(graph.find("encoder_attention", "pool"))
        self._has_one_token_type = any(
            len(node.attributes["table"]) == node.width for node in graph.find("add_token_types")
        )
        layers = [node.attributes for node in graph.find("attention")]
        self._groups = [
            _StateTables(count, shape)
            if isinstance(shape, StateShape)
            else _KvTables(count, {layer["window"] for layer in layers if layer["group"] == group})
            for group, (shape, count) in enumerate(zip(shapes, blocks, strict=True))
        ]

    def check(self, columns: Columns) -> list[Tables]:
        """Raises ValueError, or returns each group's tables."""
        counts = columns.counts
        positions = columns.positions
        if counts.min() < 1 or positions.min() < 0 or (positions > self._positions - counts).any():
            raise ValueError(_NO_SUCH_POSITION)
        if _any_outside(columns.outputs, counts + 1):
            raise ValueError("a span has more outputs than tokens")
        if _any_outside(columns.tokens, self.vocabulary):
            raise ValueError("a token id is outside the vocabulary")
        if set(map(len, columns.tables)) != {len(self._groups)}:
            raise ValueError("a span needs one block table for each cache group")
        if self.takes_whole_texts and (positions.any() or (columns.outputs != 1).any()):
            raise ValueError("an encoder takes whole texts, with one output each")
        if columns.extras:
            self._check_extras(columns, columns.extras)
        return self._check_tables(columns)

    def check_ahead(self, columns: Columns) -> list[Tables]:
        """The same for `AheadSpans`, in which less can be wrong."""
        if _any_outside(columns.positions, self._positions):
            raise ValueError(_NO_SUCH_POSITION)
        return self._check_tables(columns)

    def _check_tables(self, columns: Columns) -> list[Tables]:
        return [
            group.check(list(map(itemgetter(index), columns.tables)), columns)
            for index, group in enumerate(self._groups)
        ]

    def _check_extras(self, columns: Columns, extras: Extras) -> None:
        if _any_outside(extras.drafts, columns.counts):
            raise ValueError("a span needs a token that is not a draft")
        counts = extras.checkpoint_counts
        before = np.roll(extras.checkpoints, 1)
        before[starts_of(counts)[counts > 0]] = columns.positions[counts > 0]
        ends = (columns.positions + columns.counts - extras.drafts).repeat(counts)
        if (extras.checkpoints <= before).any() or (extras.checkpoints > ends).any():
            raise ValueError("a span's checkpoints must rise within it, and cover no draft")
        if self.takes_whole_texts and _any_outside(extras.unpooled, columns.counts):
            raise ValueError("a text needs a token to pool")
        if self._has_one_token_type and extras.pair_starts.any():
            raise ValueError("the model has only one token type")


class _KvTables:
    def __init__(self, blocks: int, windows: set[int]) -> None:
        """`windows` are those of the group's layers. A group without layers reads no table."""
        self._blocks = blocks
        self._widest = max((window or _UNLIMITED for window in windows), default=0)
        self._packer = TablePacker()

    def check(self, tables: Sequence[list[int]], columns: Columns) -> Tables:
        blocks = self._packer.pack(tables)
        lengths = as_words(list(map(len, tables)))
        if self._widest:
            if np.count_nonzero(columns.positions + columns.counts > lengths * BLOCK_SIZE):
                raise ValueError("a span has too few blocks")
            if _any_outside(blocks, self._blocks):
                self._check_visible(blocks, lengths, columns.positions)
        return Tables(blocks, lengths)

    def _check_visible(self, blocks: Ids, lengths: Ids, positions: Ids) -> None:
        """Entries that have left the window may be anything."""
        starts = starts_of(lengths)
        first_visible = starts + np.maximum(0, positions + 1 - self._widest) // BLOCK_SIZE
        bounds = np.stack([starts, first_visible], 1).ravel()
        largest_visible = np.maximum.reduceat(blocks.view(np.uint32), bounds)[1::2]
        if largest_visible.max() >= self._blocks:
            raise ValueError("a block index is outside the cache")


class _StateTables:
    def __init__(self, blocks: int, shape: StateShape) -> None:
        self._blocks = blocks
        self._shape = shape

    def check(self, tables: Sequence[list[int]], columns: Columns) -> Tables:
        """At position 0 the source is not read, and becomes the target."""
        blocks, lengths = joined(tables)
        extras = columns.extras
        if self._shape.layers:
            if (lengths != (extras.checkpoint_counts if extras else 0) + 2).any():
                raise ValueError(
                    "a span needs a block of state to read, one for each checkpoint, and one to write"
                )
            if extras and extras.drafts.max() > self._shape.max_drafts:
                raise ValueError("a span has more drafts than its state can take back")
            is_new = columns.positions == 0
            sources = starts_of(lengths)[is_new]
            blocks = blocks.copy()
            blocks[sources] = blocks[sources + lengths[is_new] - 1]
            if _any_outside(blocks, self._blocks):
                raise ValueError("a block index is outside the cache")
        return Tables(blocks, lengths)


def _any_outside(values: Ids, ends: Ids | int) -> bool:
    """Whether any is negative, or not below its end."""
    return bool(np.count_nonzero(values.view(np.uint32) >= ends))
