"""A row's product has the same bits wherever it lies in a tile, and whichever rows are beside it."""

import pytest
import torch

from elinvar.backend.base import Span
from elinvar.backend.devices import open_backend
from tests.backend.cpu.test_arithmetic import normal
from tests.backend.cuda.test_kernels import FORMATS, assert_close, pack
from tests.support.programs import run_rows

HAS_GPU = torch.cuda.is_available()
# On a GPU: past a band of rows, with matrices that get the narrow tile and the wide one.
ROWS, HIDDEN, WIDE = (2100, 1024, 8192) if HAS_GPU else (131, 64, 32)


@pytest.fixture(scope="module")
def cuda():
    return open_backend("cuda", 1)


def assert_rows_are_alone(program):
    together = program.logits()
    for first, count in [(ROWS - 1, 1), (70, 3), (5, 65)]:
        program.step([Span(list(range(first, first + count)), 0, count, [[0, 1, 2]])])
        assert program.logits().tobytes() == together[first : first + count].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS if HAS_GPU else ["bf16"])
def test_a_dense_layer(cuda, format):
    def operation(backend):
        up = pack(backend, format, normal(WIDE, HIDDEN), normal(WIDE, HIDDEN, seed=1))
        down = pack(backend, format, normal(HIDDEN, WIDE))
        return lambda ops, x: ops.linear(ops.linear(x, up, activation="silu"), down, residual=x)

    rows = normal(ROWS, HIDDEN)
    assert_rows_are_alone(run_rows(rows, lambda ops, x, _: operation(cuda)(ops, x), backend=cuda))
    if HAS_GPU:
        assert_close(cuda, rows[:200], operation, 3 * FORMATS[format])


@pytest.mark.skipif(not HAS_GPU, reason="the interpreter has no tensor cores")
@pytest.mark.parametrize("format", ["bf16", "f16"])
def test_a_shards_narrower_tile_gives_the_bits_of_the_whole_matrix(cuda, format):
    weights, rows = normal(2 * WIDE, HIDDEN), normal(200, HIDDEN)
    whole, shard = (
        run_rows(rows, lambda ops, x, _, part=part: ops.linear(x, pack(cuda, format, part)), backend=cuda)
        for part in (weights, weights[:192])
    )
    assert whole.logits()[:, :192].tobytes() == shard.logits().tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["bf16", "int4", "MXFP4"] if HAS_GPU else ["MXFP4"])
def test_experts(cuda, format):
    experts = [pack(cuda, format, normal(64, HIDDEN, seed=seed)) for seed in range(3)]

    def run(ops, x, _):
        routes = ops.route(x, 2, True, experts=3)
        return ops.mix_experts(ops.expert_linear(x, routes, experts), routes)

    assert_rows_are_alone(run_rows(normal(ROWS, HIDDEN), run, backend=cuda))
