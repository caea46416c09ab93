"""The recorded graph, and what both back ends make of it."""

import numpy as np
import pytest

from elinvar.backend.base import Attention, Span
from elinvar.backend.graph import Shape
from elinvar.backend.ops import record
from elinvar.backend.weights import PackedMatrix
from tests.backend.cpu.test_arithmetic import normal


def test_a_value_is_finished_by_its_last_reader_and_the_output_never():
    def forward(ops):
        x = ops.embed(PackedMatrix(None, "f32", 4, 8))
        output = ops.norm(ops.soft_cap(x, 1), normal(8), 1e-5, residual=x)
        tail = ops.soft_cap(output, 1)
        ops.norm(tail, normal(8), 1e-5, residual=tail)
        return output

    graph = record(forward, [])
    finished = [[graph.nodes.index(source) for source in sources] for _, sources in graph.schedule()]
    assert finished == [[], [], [1, 0], [], [3]]


def test_the_forward_pass_is_recorded_once_and_needs_no_cache(backend):
    rows = normal(5, 70)
    table = backend.pack([rows], "none")
    calls = []

    def forward(ops):
        calls.append(ops)
        return ops.columns(ops.output_rows(ops.embed(table)), 3, 69)

    program = backend.compile(forward, [], [])
    for tokens in ([4, 0, 2], [1, 3]):
        program.step([Span(tokens, 0, 2, [])])
        assert program.logits().tobytes() == rows[tokens[-2:], 3:69].tobytes()
    assert len(calls) == 1


def test_an_operation_that_a_back_end_lacks_is_refused_by_name(backend):
    with pytest.raises(ValueError, match="back end has no operation fourier"):
        backend.compile(lambda ops: ops._add("fourier", Shape(8), {}), [], [])


def test_attention_in_a_group_that_does_not_exist():
    table = PackedMatrix(None, "f32", 4, 6)
    with pytest.raises(ValueError, match="no cache group 0"):
        record(lambda ops: ops.attention(ops.embed(table), None, Attention(0, 0, 1, 1.0)), [])


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], -1, 1, []), "positions"),
        (Span([0, 0], 2, 1, []), "positions"),
        (Span([], 0, 0, []), "needs tokens"),
        (Span([0], 0, 2, []), "more outputs"),
        (Span([3], 0, 1, []), "vocabulary"),
        (Span([-1], 0, 1, []), "vocabulary"),
    ],
)
def test_spans_are_checked_against_the_graphs_tables(backend, span, message):
    table = backend.pack([np.zeros((3, 8), np.float32)], "none")
    program = backend.compile(lambda ops: ops.embed(table, positions=table), [], [])
    with pytest.raises(ValueError, match=message):
        program.step([span])
