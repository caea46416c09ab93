"""No call from Python reaches outside the buffers that it gave."""

import gc
import threading

import numpy as np
import pytest

from elinvar.backend.base import BLOCK_SIZE, Attention, SampleRequest, Span
from elinvar.backend.cpu import _kernels
from tests.support.programs import run_rows, with_logits

F32, F16 = _kernels.WeightFormat.f32, _kernels.KvFormat.f16


def ids(*values):
    return np.array(values, np.int32)


def matrix(outputs, inputs):
    return _kernels.Matrix(
        np.zeros(_kernels.matrix_bytes(F32, outputs, inputs), np.uint8), F32, outputs, inputs
    )


def ones(count):
    return np.ones(count, np.float32)


def linear(program, out, x, matrices, routes=None, residual=None, bias=None):
    program.linear(out, x, routes, residual, matrices, bias, False, _kernels.Activation.none)


@pytest.mark.parametrize("expert", [-1, 2, np.nan])
def test_a_route_to_no_expert(expert):
    with pytest.raises(ValueError, match="names no expert"):
        run_rows(
            [[expert, 1]],
            lambda ops, x, cpu: ops.expert_linear(x, x, [cpu.pack([ones(2)[None]], "none")] * 2),
        )


def test_a_position_beyond_its_table():
    def embed(ops, x, cpu):
        return ops.embed(cpu.pack([ones(3)[:, None]], "none"), 1, cpu.pack([ones(2)[:, None]], "none"))

    with pytest.raises(ValueError, match="positions"):
        run_rows([[0]] * 3, embed)


def test_python_and_the_kernels_agree_on_the_block_size():
    assert _kernels.BLOCK_SIZE == BLOCK_SIZE


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([0], 0, 1, [[1]]), "block index"),
        (Span([0], 0, 1, [[-1]]), "block index"),
        (Span([0], 32, 1, [[0]]), "too few blocks"),
        (Span([0], -1, 1, [[0]]), "positions"),
        (Span([0], 2**31 - 1, 1, [[0]]), "positions"),
        (Span([], 0, 0, [[0]]), "needs tokens"),
        (Span([0], 0, 2, [[0]]), "more outputs"),
        (Span([2], 0, 1, [[0]]), "vocabulary"),
        (Span([-1], 0, 1, [[0]]), "vocabulary"),
    ],
)
def test_bad_spans(span, message):
    with pytest.raises(ValueError, match=message):
        run_rows(np.zeros((2, 6)), lambda ops, x, cpu: ops.attention(x, None, Attention(0, 0, 1, 1.0))).step(
            [span]
        )


@pytest.mark.parametrize(
    "draw",
    [
        SampleRequest(1),
        SampleRequest(-1),
        SampleRequest(0, token=3),
        SampleRequest(0, temperature=float("nan")),
        SampleRequest(0, temperature=1, top_p=float("nan")),
        SampleRequest(0, repeated=ids(3)),
        SampleRequest(0, biased=ids(-1), biases=np.zeros(1, np.float32)),
        SampleRequest(0, biased=ids(0, 1), biases=np.zeros(1, np.float32)),
    ],
)
def test_bad_draws(draw):
    with pytest.raises(ValueError):
        with_logits([0.0, 1.0, 2.0]).sample([draw])


@pytest.mark.parametrize(
    "record",
    [
        lambda p, wide, narrow: p.embed(9, matrix(4, 8), 1, None),
        lambda p, wide, narrow: p.embed(narrow, matrix(4, 200), 1, None),
        lambda p, wide, narrow: p.embed(narrow, matrix(4, 8), 1, matrix(4, 200)),
        lambda p, wide, narrow: p.embed(p.add_slot(8, False, 2), matrix(4, 8), 1, None),
        lambda p, wide, narrow: p.norm(narrow, wide, None, ones(200), None, 1e-5),
        lambda p, wide, narrow: p.norm(wide, wide, None, ones(8), None, 1e-5),
        lambda p, wide, narrow: p.norm(wide, wide, None, ones(200), ones(8), 1e-5),
        lambda p, wide, narrow: p.norm(wide, wide, narrow, ones(200), None, 1e-5),
        lambda p, wide, narrow: linear(p, narrow, narrow, [matrix(200, 8)]),
        lambda p, wide, narrow: linear(p, narrow, narrow, [matrix(8, 200)]),
        lambda p, wide, narrow: linear(p, narrow, narrow, []),
        lambda p, wide, narrow: linear(p, wide, narrow, [matrix(200, 8)], residual=narrow),
        lambda p, wide, narrow: linear(p, wide, narrow, [matrix(200, 8)], bias=ones(8)),
        lambda p, wide, narrow: linear(p, p.add_slot(8, True, 1), narrow, [matrix(8, 8)]),
        lambda p, wide, narrow: linear(p, narrow, p.add_slot(8, False, 2), [matrix(8, 8)]),
        lambda p, wide, narrow: linear(p, p.add_slot(8, False, 5), narrow, [matrix(8, 8)], routes=narrow),
        lambda p, wide, narrow: linear(
            p, p.add_slot(8, False, 4), narrow, [matrix(8, 8), matrix(8, 9)], routes=narrow
        ),
        lambda p, wide, narrow: p.route(wide, narrow, True),
        lambda p, wide, narrow: p.mix_experts(narrow, p.add_slot(8, False, 3), narrow, None),
        lambda p, wide, narrow: p.mix_experts(wide, p.add_slot(8, False, 4), narrow, None),
        lambda p, wide, narrow: p.soft_cap(narrow, wide, 1),
        lambda p, wide, narrow: p.rotary_angles(narrow, ones(100), 1.0),
        lambda p, wide, narrow: p.attention(narrow, narrow, narrow, Attention(0, 0, 1, 1.0)),
        lambda p, wide, narrow: p.attention(
            narrow, p.add_slot(24, False, 1), narrow, Attention(0, 1, 1, 1.0)
        ),
        lambda p, wide, narrow: p.attention(narrow, p.add_slot(24, False, 1), wide, Attention(0, 0, 1, 1.0)),
        lambda p, wide, narrow: p.attention(
            narrow, p.add_slot(24, False, 1), None, Attention(0, 0, 1, 1.0, key_weight=ones(2))
        ),
        lambda p, wide, narrow: p.output_rows(p.add_slot(8, True, 1), wide),
        lambda p, wide, narrow: _kernels.Matrix(np.zeros(64, np.uint8), F32, 64, 64),
    ],
)
def test_operations_whose_shapes_do_not_fit(record):
    cache = np.zeros(_kernels.block_bytes(F16, 1, 1, 8), np.uint8)
    program = _kernels.Program(_kernels.Device("scalar", 1))
    program.add_cache(cache, F16, 1, 1, 8)
    with pytest.raises(ValueError):
        record(program, program.add_slot(200, False, 1), program.add_slot(8, False, 1))


@pytest.mark.parametrize(("row_bytes", "short_by"), [(31, 0), (32, 1)])
def test_packing_checks_both_buffers(row_bytes, short_by):
    out = np.zeros(_kernels.matrix_bytes(F32, 3, 8) - short_by, np.uint8)
    parts = [np.zeros((3, row_bytes), np.uint8)]
    with pytest.raises(ValueError):
        _kernels.Device("scalar", 1).pack(parts, parts, F32, 8, False, F32, out)


def test_a_paused_run_cannot_be_misused():
    cache = np.zeros(_kernels.block_bytes(F16, 1, 1, 8), np.uint8)
    program = _kernels.Program(_kernels.Device("scalar", 1))
    program.add_cache(cache, F16, 1, 1, 8)
    slot = program.add_slot(8, False, 1)
    program.pause()
    program.run([Span([5], 0, 0, [[0]])])
    with pytest.raises(ValueError, match="do not fill"):
        program.write(slot, np.zeros((2, 8), np.float32))
    program.embed(slot, matrix(2, 8), 1, None)
    with pytest.raises(ValueError, match="no run is paused"):
        program.resume()


def test_a_program_keeps_its_weights_and_takes_callers_in_turn():
    rows = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    program = run_rows(
        rows, lambda ops, x, cpu: ops.linear(x, cpu.pack([np.eye(64, dtype=np.float32)], "none"))
    )
    del program.pools
    gc.collect()
    span = Span(list(range(64)), 0, 64, [[0, 1]])
    threads = [threading.Thread(target=lambda: [program.step([span]) for _ in range(200)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (program.logits() == rows).all()
