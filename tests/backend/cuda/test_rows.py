"""Operations on single rows, and the routing of rows to experts, against the CPU's."""

import numpy as np
import pytest

from elinvar.backend.base import CacheShape, Span
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.devices import open_backend
from tests.backend.cpu.test_arithmetic import normal
from tests.support.programs import run_rows

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def cuda():
    return open_backend("cuda", 1)


def on_both(cuda, rows, run, spans=None):
    """The GPU's results, then the CPU's."""
    spans = spans or [Span(list(range(len(rows))), 0, len(rows), [[0]])]

    def results(backend):
        table = backend.pack([rows], "none")
        program = backend.compile(lambda ops: run(ops, ops.embed(table)), [CacheShape("f16", 1, 1, 2)], [1])
        program.step(spans)
        return program.logits()

    return results(cuda), results(CpuBackend(1))


COPIES = {
    "columns": lambda ops, x: ops.columns(x, 3, 1090),
    "aligned_columns": lambda ops, x: ops.columns(x, 64, 192),
    "join_columns": lambda ops, x: ops.join_columns(ops.columns(x, 0, 77), x),
    "scale": lambda ops, x: ops.scale(x, 0.3),
    "scale_and_add": lambda ops, x: ops.scale(x, 0.25, ops.scale(x, 0.7)),
}


@pytest.mark.parametrize("name", COPIES)
def test_copying_and_scaling_give_the_cpus_bits(cuda, name):
    found, expected = on_both(cuda, normal(3, 1100), COPIES[name])
    assert found.tobytes() == expected.tobytes()


@pytest.mark.parametrize("outputs", [(1, 0, 2), (3, 1, 2), (0, 0, 0)])
def test_layer_input_of_the_output_rows(cuda, outputs):
    def run(ops, x):
        gates = ops.output_rows(ops.columns(x, 1, 41))
        return ops.layer_input(gates, x, ops.scale(x, -0.3), 80, normal(40), 1e-6)

    tokens = ([0, 1, 2], [3], [4, 5])
    spans = [Span(own, 0, count, [[0]]) for own, count in zip(tokens, outputs, strict=True)]
    found, expected = on_both(cuda, normal(6, 160), run, spans)
    assert len(found) == sum(outputs)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)


def test_a_soft_cap_keeps_the_digits_of_small_values(cuda):
    sizes = np.geomspace(1e-8, 1e3, 500, dtype=np.float32)
    rows = np.stack([sizes, -sizes])
    found = run_rows(rows, lambda ops, x, _: ops.soft_cap(x, 30.0), backend=cuda).logits()
    np.testing.assert_allclose(found, 30 * np.tanh(rows.astype(np.float64) / 30), rtol=1e-6)


def test_rotary_angles_are_accurate_far_into_a_context(cuda):
    frequencies = np.geomspace(1, 2e-6, 64, dtype=np.float32)
    spans = [Span([0, 0], position, 2, [[0] * (position // 32 + 2)]) for position in (128_000, 1_000_000)]
    found, expected = on_both(cuda, normal(1, 1), lambda ops, x: ops.rotary_angles(frequencies, 1.0), spans)
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-7)


ROUTERS = {
    "softmax": (False, {"experts": 59, "epsilon": 0.1}),
    "scaled_softmax": (True, {"scale": 2.5, "expert_scales": normal(60)}),
    "sigmoid": (False, {"sigmoid": True}),
    "biased_sigmoid": (True, {"sigmoid": True, "choice_bias": normal(60).round(), "epsilon": 1e-6}),
    "groups": (True, {"sigmoid": True, "groups": 6, "top_groups": 2}),
    "biased_groups": (
        True,
        {"experts": 48, "sigmoid": True, "choice_bias": normal(48), "groups": 3, "top_groups": 1},
    ),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_routes_with_ties_and_faults(cuda, name):
    normalized, settings = ROUTERS[name]
    logits = normal(8, 60)
    logits[2:5] = logits[2:5].round()
    logits[5] = 0
    logits[6, 40] = np.nan
    logits[7, 3] = np.inf
    found, expected = on_both(cuda, logits, lambda ops, x: ops.route(x, 5, normalized, **settings))
    assert found[:, :5].tolist() == expected[:, :5].tolist()
    np.testing.assert_allclose(found, expected, rtol=2e-6)


@pytest.mark.parametrize("has_residual", [False, True])
def test_mixing_with_a_shared_expert(cuda, has_residual):
    def run(ops, x):
        gate = ops.columns(x, 0, 5)
        routes = ops.route(gate, 1, False, experts=4)
        return ops.mix_experts(x, routes, x if has_residual else None, ops.scale(x, -3.0), gate)

    found, expected = on_both(cuda, normal(4, 1100), run)
    np.testing.assert_allclose(found, expected, rtol=0, atol=3e-6)
