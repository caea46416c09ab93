"""A step's spans, as the lists that the kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from elinvar.backend.base import BLOCK_SIZE, Span
from elinvar.backend.cuda.kernels.attention import SPLIT

_LARGEST_GRAPH = 256


class BatchShape(NamedTuple):
    """It decides every launch's grid, and the address of every list."""

    rows: int
    outputs: int
    tiles: int
    splits: int


class BatchLists(NamedTuple):
    tokens: Any
    positions: Any
    """-1 in a row that is padding."""
    table_starts: Any
    """Where the row's blocks are listed in `tables`."""
    output_rows: Any
    tiles: Any
    """For attention: the first row and the number of tokens of each."""
    tables: Any
    """Last, since its size varies."""


def is_decoding(spans: Sequence[Span]) -> bool:
    return len(spans) <= _LARGEST_GRAPH and all(len(span.tokens) == span.outputs == 1 for span in spans)


def arrange(spans: Sequence[Span], tile_tokens: int, pool: int) -> tuple[BatchShape, BatchLists]:
    """Decode steps are padded to a few shapes, each of which gets a CUDA graph."""
    lists = BatchLists([], [], [], [], [], [])
    for tokens, position, outputs, blocks in spans:
        first, count = len(lists.tokens), len(tokens)
        if (
            not 0 <= position < position + count <= len(blocks) * BLOCK_SIZE
            or min(blocks) < 0
            or max(blocks) >= pool
        ):
            raise ValueError("a span's positions or blocks are outside the cache")
        lists.tokens.extend(tokens)
        lists.positions.extend(range(position, position + count))
        lists.table_starts.extend([len(lists.tables)] * count)
        lists.output_rows.extend(range(first + count - outputs, first + count))
        for token in range(0, count, tile_tokens):
            lists.tiles.extend((first + token, min(tile_tokens, count - token)))
        lists.tables.extend(blocks)
    splits = max(lists.positions) // SPLIT.value + 1
    if is_decoding(spans):
        splits, spare = _power_of_two(splits), _power_of_two(len(spans)) - len(spans)
        for words, filler in zip(lists, ([0], [-1], [0], [0], [0, 0], []), strict=True):
            words.extend(filler * spare)
    return BatchShape(len(lists.tokens), len(lists.output_rows), len(lists.tiles) // 2, splits), lists


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
