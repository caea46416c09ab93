"""The recurrent operations against the CPU's, and their state under any cut into spans."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from elinvar.backend.base import CacheSlot, Capacity, Span, StateShape
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.devices import open_backend
from tests.backend.cpu.test_arithmetic import normal
from tests.support.programs import run_rows

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

HAS_GPU = torch.cuda.is_available()
TOKENS = 300 if HAS_GPU else 12
MAX_DRAFTS = 3
BLOCKS = 16
SLOT = CacheSlot(group=0, layer=1)

# By name: the operation, its state and its key heads. The odd sizes fill no tile, and take more than one.
KINDS = {
    "silu_conv": ("silu", StateShape(2, 530, 4, 0, 0, 0), 0),
    "gated_conv": ("gated", StateShape(2, 70, 7, 0, 0, 0), 0),
    "delta_rule": ("delta_rule", StateShape(2, 5, 2, 1, 35, 43), 1),
    "selective_scan": ("selective_scan", StateShape(2, 5, 2, 2, 19, 7), 1),
}
if HAS_GPU:
    KINDS |= {
        "qwen3_5_conv": ("silu", StateShape(2, 8192, 4, 0, 0, 0), 0),
        "lfm2_conv": ("gated", StateShape(2, 2048, 3, 0, 0, 0), 0),
        "qwen3_5": ("delta_rule", StateShape(2, 8192, 4, 32, 128, 128), 16),
        "mamba2": ("selective_scan", StateShape(2, 6144, 4, 64, 128, 64), 8),
    }


def inputs_of(kind):
    _, shape, key_heads = KINDS[kind]
    if not shape.heads:
        return normal(TOKENS, 3 * shape.channels)
    return normal(TOKENS, 2 * key_heads * shape.key_dim + shape.heads * shape.value_dim)


def compiled(kind, max_drafts=0, rows=None, backend=None):
    """Token `i` is row `i`. The pool starts as NaN."""
    operation, shape, key_heads = KINDS[kind]
    backend = backend or open_backend("cuda", 1)
    table = backend.pack([inputs_of(kind) if rows is None else rows], "none")
    rates, step_bias = -np.exp(normal(shape.heads) - 2), normal(shape.heads, seed=1)

    def forward(ops):
        x = ops.embed(table)
        if operation == "delta_rule":
            return ops.delta_rule(x, x, SLOT, key_heads, rates, step_bias, 3)
        if operation == "selective_scan":
            skip = normal(shape.heads, seed=2)
            return ops.selective_scan(x, x, SLOT, key_heads, rates, step_bias, skip, (0.3, 1.2), 5)
        bias = normal(shape.channels) if operation == "silu" else None
        return ops.causal_conv(x, SLOT, normal(shape.channels, shape.taps), bias, operation)

    program = backend.compile(forward, [replace(shape, max_drafts=max_drafts)], [BLOCKS])
    program.pools[0][:] = 0xFF
    return program


def span(start, stop, table, checkpoints=(), drafts=0, wrong=()):
    tokens = [*range(start, stop), *wrong]
    return Span(tokens, start, len(tokens), [table], checkpoints, drafts)


def run(program, *spans):
    """Each span's results."""
    faults, _ = program.step(spans)
    assert not faults
    return np.split(program.logits(), np.cumsum([each.outputs for each in spans])[:-1])


@cache
def in_one_span(kind):
    return run(compiled(kind), span(0, TOKENS, [0, 0]))[0]


def assert_exact(program, kind, *spans):
    """Runs the spans together. Their tokens, up to the first wrong one, must give the bits of one span."""
    for each, found in zip(spans, run(program, *spans), strict=True):
        right = sum(token == each.position + index for index, token in enumerate(each.tokens))
        assert found[:right].tobytes() == in_one_span(kind)[each.position :][:right].tobytes(), each


@pytest.mark.parametrize("kind", KINDS)
def test_against_the_cpu(kind):
    [expected] = run(compiled(kind, backend=CpuBackend(1)), span(0, TOKENS, [0, 0]))
    np.testing.assert_allclose(in_one_span(kind), expected, rtol=0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_snapshots_and_padded_decoding_change_no_bit(kind):
    program = compiled(kind)
    assert_exact(program, kind, span(0, 1, [9, 0]), span(0, 8, [1, 2, 3, 4, 1], (2, 5, 8)))
    kept = [program.read_block(0, block).tobytes() for block in (0, 2, 9)]
    # Three sequences are padded to four, and the padding names block 0.
    assert_exact(program, kind, span(8, 9, [1, 1]), span(2, 3, [2, 5]), span(5, 6, [3, 6, 3], (6,)))
    assert_exact(program, kind, span(6, 7, [6, 6]), span(3, 5, [5, 5]), span(8, TOKENS, [4, 4]))
    assert [program.read_block(0, block).tobytes() for block in (0, 2, 9)] == kept
    assert_exact(program, kind, span(1, 2, [0, 0]))


@pytest.mark.parametrize("kind", KINDS)
def test_rejected_drafts_and_padded_rows_change_no_bit(kind):
    program = compiled(kind, MAX_DRAFTS)
    program._shape_without_graph = lambda needed: needed._replace(rows=12, spans=4)
    assert_exact(program, kind, span(0, 1, [0, 0], drafts=3, wrong=[0, 0, 0]))
    assert_exact(program, kind, span(1, 3, [0, 1, 0], (2,), drafts=3, wrong=[0, 0]))
    assert_exact(program, kind, span(3, 7, [0, 0], drafts=3), span(2, 3, [1, 1]))
    # Each accepts another number of the same drafts.
    assert_exact(program, kind, span(7, 9, [0, 2], drafts=1), span(6, 7, [0, 3]), span(4, 5, [0, 4]))
    assert_exact(program, kind, span(9, 10, [2, 2]))


@pytest.mark.skipif(not HAS_GPU, reason="only a GPU runs programs at the same time")
@pytest.mark.parametrize("kind", KINDS)
def test_a_crowd_with_random_cuts_changes_no_bit(kind):
    program, draw = compiled(kind, MAX_DRAFTS), random.Random(0)
    program.warm_up(Capacity(rows=64, outputs=64, spans=4, context=TOKENS))  # Small steps replay graphs.
    places = [(0, block) for block in range(0, BLOCKS, 4)]  # Each sequence has four blocks.
    for _ in range(100):
        spans = []
        for index, (position, block) in enumerate(places):
            position %= TOKENS
            sure = draw.randint(position + 1, min(TOKENS, position + draw.choice([1, 3, 70])))
            drafts = draw.randint(0, min(MAX_DRAFTS, TOKENS - sure))
            end = sure + draw.randint(0, drafts)
            checkpoints = sorted({draw.randint(position + 1, sure) for _ in range(draw.randint(0, 2))})
            others = sorted({*range(4 * index, 4 * index + 4)} - {block})
            spare, *snapshots = draw.sample(others, 1 + len(checkpoints))
            table = [block, *snapshots, draw.choice([block, block, spare])]
            spans.append(span(position, end, table, tuple(checkpoints), drafts, [0] * (sure + drafts - end)))
            places[index] = draw.choice([(end, table[-1]), *zip(checkpoints, snapshots, strict=True)])
        assert_exact(program, kind, *spans)


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_is_not_finite_is_reported_and_spoils_no_other_sequence(kind):
    rows = inputs_of(kind)
    rows[9] = np.inf
    program = compiled(kind, rows=rows)
    faults, _ = program.step([span(0, 1, [0, 0], wrong=[9]), span(0, 2, [1, 1])])
    assert faults == [1]
    assert program.logits()[2:].tobytes() == in_one_span(kind)[:2].tobytes()
    assert_exact(program, kind, span(0, 1, [0, 0]))


def test_a_source_that_lacks_the_position_is_a_fault():
    program = compiled("delta_rule", MAX_DRAFTS)
    program.step([span(0, 3, [0, 0], drafts=1)])
    faults, _ = program.step([span(1, 2, [0, 1]), span(3, 4, [0, 2]), span(4, 5, [0, 3]), span(4, 5, [9, 4])])
    assert faults == [0, 2, 3]


@pytest.mark.parametrize(("size", "gate_first"), [(24, False), (128, False), (1536, True)])
def test_the_gated_norm_against_the_cpu(size, gate_first):
    def operation(ops, x, _):
        return ops.gated_norm(ops.columns(x, 0, 3072), x, 201, normal(3072), size, 1e-5, gate_first)

    found, expected = (
        run_rows(normal(3, 3300), operation, backend=backend).logits()
        for backend in (open_backend("cuda", 1), None)
    )
    np.testing.assert_allclose(found, expected, rtol=3e-6)
