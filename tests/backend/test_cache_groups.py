"""Several KV pools in one program, on both back ends. A window group may free its old blocks."""

from itertools import pairwise

import numpy as np
import pytest

from elinvar.backend.base import BLOCK_SIZE, NO_BLOCK, Attention, CacheShape, Span, first_visible_block
from elinvar.backend.devices import open_backend
from tests.backend.cpu.test_arithmetic import normal

WINDOW, LENGTH, BLOCKS = 40, 150, 5
FULL, WINDOWED, ABSENT = range(3)
NAN, INFINITY = np.uint16(0xFFFF), np.uint16(0x7C00)


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def backend(request):
    if request.param == "cuda":
        pytest.importorskip("triton")
    return open_backend(request.param, 2)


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


def fill(block, halves):
    low, high = int(halves).to_bytes(2, "little")
    block[0::2] = low
    block[1::2] = high


@pytest.mark.parametrize(("kv_dtype", "poison"), [("f16", NAN), ("f16", INFINITY), ("int8", NAN)])
@pytest.mark.parametrize("entry", ["freed", "stale"])
def test_no_result_depends_on_a_freed_block(backend, kv_dtype, poison, entry):
    table = [2, 5, 1, 4, 3]
    whole = compile_hybrid(backend, kv_dtype)
    whole.step([span(0, LENGTH, table)])
    expected = whole.logits()
    assert np.isfinite(expected).all()

    program = compile_hybrid(backend, kv_dtype)
    pool = program.pools[WINDOWED]
    for block in pool:
        fill(block, poison)
    # Spans start with 0 to 3 blocks freed, so the first visible block is at both halves of a chunk.
    cuts = [0, 70, 71, 72, 103, 135, 136, LENGTH]
    for start, stop in pairwise(cuts):
        freed = first_visible_block(start, WINDOW)
        for block in table[:freed]:
            fill(pool[block], poison)
        given = [NO_BLOCK] * freed + table[freed:] if entry == "freed" else table
        faults, _ = program.step([span(start, stop, given)])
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
