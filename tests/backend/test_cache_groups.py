"""Several KV pools in one program, on both back ends. A window group may free its old blocks."""

import numpy as np
import pytest

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK, Attention, CacheShape, Span, first_visible_block
from tests.backend.cpu.test_arithmetic import normal

WINDOW = 40
LENGTH = 137
BLOCKS = 5
FULL, WINDOWED, ABSENT = range(3)
# Two bytes each. The first is also NaN as a float32 scale.
NAN = b"\xff\xff"
INFINITY = b"\x00\x7c"


def compile_hybrid(backend, kv_dtype):
    """A full layer, then a window layer with other heads. The third group has no layers here."""
    table = backend.pack([normal(LENGTH, 48)], "none")
    mixer = backend.pack([normal(32, 16)], "none")

    def forward(ops):
        x = ops.attention(ops.embed(table), None, Attention(FULL, 0, 1, 0.25))
        return ops.attention(ops.linear(x, mixer), None, Attention(WINDOWED, 1, 2, 0.25, WINDOW, 5.0))

    shapes = [CacheShape(kv_dtype, 1, 1, 16), CacheShape(kv_dtype, 2, 1, 8), CacheShape(kv_dtype, 0, 1, 8)]
    return backend.compile(forward, shapes, [BLOCKS, BLOCKS + 1, 3])


def span(start, stop, window_table):
    return Span(list(range(start, stop)), start, stop - start, [[4, 0, 3, 1, 2], window_table, [NO_BLOCK]])


def fill(block, pattern):
    low, high = pattern
    block[0::2] = low
    block[1::2] = high


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
def test_no_result_depends_on_a_freed_block(backend, kv_dtype):
    table = [2, 5, 1, 4, 3]
    program = compile_hybrid(backend, kv_dtype)
    pool = program.pools[WINDOWED]
    pool[:] = 0xFF
    program.step([span(0, LENGTH, table)])
    expected = program.logits()
    assert np.isfinite(expected).all()

    # From 1 to 3 blocks are freed, so the first visible one is in either half of a chunk of 64.
    for start, stop in [(71, 72), (101, 105), (103, 104), (135, 137)]:
        freed = first_visible_block(start, WINDOW)
        # A freed block's entry may be NO_BLOCK, or may still name it.
        for poison, entries in [(NAN, [NO_BLOCK] * freed), (NAN, table[:freed]), (INFINITY, table[:freed])]:
            for block in table[:freed]:
                fill(pool[block], poison)
            faults, _ = program.step([span(start, stop, entries + table[freed:])])
            assert faults == []
            assert program.logits().tobytes() == expected[start:stop].tobytes()


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([[0, 1, 2], [NO_BLOCK, NO_BLOCK, 2], []], "block index"),
        ([[NO_BLOCK, 1, 2], [0, 1, 2], []], "block index"),
        ([[0, 1, BLOCKS], [0, 1, 2], []], "block index"),
        ([[0, 1, 2], [0, 1], []], "too few blocks"),
        ([[0, 1, 2], [0, 1, 2]], "one block table for each cache group"),
    ],
)
def test_bad_tables(backend, tables, message):
    with pytest.raises(ValueError, match=message):
        compile_hybrid(backend, "f16").step([Span([0], BLOCK_SIZE + WINDOW, 1, tables)])


def test_a_block_is_copied_within_its_group(backend):
    program = compile_hybrid(backend, "f16")
    for pool in program.pools:
        pool[:] = 0
        pool[1] = 7
    program.copy_block(WINDOWED, 1, 2)
    program.copy_block(ABSENT, 1, 2)
    assert (program.pools[WINDOWED][2] == 7).all()
    assert (program.pools[FULL][2] == 0).all()
    assert backend.block_bytes(CacheShape("f16", 0, 1, 8)) == 0
