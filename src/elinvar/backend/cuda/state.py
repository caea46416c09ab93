"""The pool of a group of recurrent layers.

A block has all layers of the group for one sequence. Everything is 32 bits wide, and a layer is

    the convolution's last inputs:  [position % ring_rows][channel]
    for each head:
        a header for each strip of `STRIP` values
        the matrix:  [strip][run of keys][STRIP values][RUN keys]
        two logs of drafts, which take turns:  [2][max_drafts][key, change of the values, decay]
"""

from typing import Any, NamedTuple

import torch

from elinvar.backend.base import StateShape

STRIP = 32
"""Values of a head that one program advances. Qwen3.5 then has 128 programs a span, and an H100 132 SMs."""

RUN = 32
"""Keys that are stored together. Eight threads share them, so a sum over keys takes three shuffles."""

HEADER = 4
_LINE = 32


class StateLayout(NamedTuple):
    """Counts of 32-bit words. Each part starts on a cache line."""

    ring_rows: int
    ring_stride: int
    keys: int
    """`key_dim` as stored: a power of two, as the size of a tile must be."""
    strips: int
    matrix_at: int
    log_at: int
    update: int
    """One row of a log."""
    head: int
    heads_at: int
    layer: int


def state_layout(shape: StateShape) -> StateLayout:
    ring_rows = shape.taps - 1 + shape.max_drafts
    ring_stride = _whole_lines(shape.channels)
    keys = max(RUN, 1 << (shape.key_dim - 1).bit_length())
    strips = -(-shape.value_dim // STRIP)
    matrix_at = _whole_lines(strips * HEADER)
    log_at = matrix_at + strips * STRIP * keys
    update = _whole_lines(keys + strips * STRIP + 1)
    head = log_at + 2 * shape.max_drafts * update
    heads_at = ring_rows * ring_stride
    layer = heads_at + shape.heads * head
    return StateLayout(ring_rows, ring_stride, keys, strips, matrix_at, log_at, update, head, heads_at, layer)


def block_bytes(shape: StateShape) -> int:
    return 4 * shape.layers * state_layout(shape).layer


class StatePool:
    """`rings` and `heads` are views of `memory`, which begin at each layer's part of the first block."""

    def __init__(self, shape: StateShape, blocks: int, device: Any) -> None:
        self.shape = shape
        self.layout = state_layout(shape)
        self.block_words = shape.layers * self.layout.layer
        words = torch.empty(blocks * self.block_words, dtype=torch.float32, device=device)
        self.memory = words.view(torch.uint8).view(blocks, block_bytes(shape))
        self.rings = [words[layer * self.layout.layer :] for layer in range(shape.layers)]
        self.heads = [ring[self.layout.heads_at :] for ring in self.rings]


def _whole_lines(words: int) -> int:
    return -(-words // _LINE) * _LINE
