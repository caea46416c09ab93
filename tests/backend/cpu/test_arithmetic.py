"""Each operation against NumPy in float64, and each kernel set against the scalar one."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from elinvar.backend.base import Attention, CacheShape, SampleRequest
from elinvar.backend.cpu import CpuBackend, _kernels, isa
from elinvar.errors import SetupError
from tests.support.programs import run_rows, with_logits

EPSILON = 2.0**-24


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def multiply(x, parts, quantization="none", bias=None, gated=False, activation="none"):
    return run_rows(
        x,
        lambda ops, rows, cpu: ops.linear(rows, cpu.pack(parts, quantization, gated), bias, None, activation),
    ).logits()


@pytest.mark.parametrize("kernel_set", _kernels.supported_sets()[:-1])
def test_every_set_equals_the_scalar_one(kernel_set):
    assert _kernels.arithmetic_digest(kernel_set, 60) == _kernels.arithmetic_digest("scalar", 60)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (7, 65, 63), (101, 130, 193)])
def test_float_linear_is_within_the_error_bound_of_its_sum(dtype, rows, outputs, inputs):
    x, weights, bias = normal(rows, inputs), normal(outputs, inputs, seed=1).astype(dtype), normal(outputs)
    wide = weights.astype(np.float64)
    bound = (inputs + 1) * EPSILON * (abs(x) @ abs(wide).T + abs(bias))
    assert (abs(multiply(x, [weights], bias=bias) - (x @ wide.T + bias)) <= bound).all()


@pytest.mark.parametrize(("quantization", "relative_error"), [("int8", 0.012), ("int4", 0.1)])
def test_quantized_linear_is_not_hurt_by_an_outlier(quantization, relative_error):
    x, weights = normal(9, 200), normal(70, 200)
    x[:, 5] *= 300
    exact = x.astype(np.float64) @ weights.T
    assert np.linalg.norm(multiply(x, [weights], quantization) - exact) < relative_error * np.linalg.norm(
        exact
    )


def test_gated_linear_is_silu_of_the_gates_times_the_values():
    gates = np.linspace(-100, 100, 333, dtype=np.float32)[:, None]
    bias = np.concatenate([np.zeros(333), np.arange(333)]).astype(np.float32)
    found = multiply([[1.0]], [gates, np.ones_like(gates)], bias=bias, gated=True, activation="silu")[0]
    expected = gates[:, 0] * scipy.special.expit(gates[:, 0].astype(np.float64)) * (1 + np.arange(333))
    np.testing.assert_allclose(found, expected, rtol=12 * EPSILON, atol=1e-30)


@pytest.mark.parametrize(("quantization", "relative_error"), [("none", 0), ("int8", 0.01), ("int4", 0.1)])
def test_a_packed_table_gives_its_rows_back(quantization, relative_error):
    table = normal(70, 100)
    found = run_rows(table, lambda ops, x, cpu: ops.embed(cpu.pack([table], quantization))).logits()
    assert np.linalg.norm(found - table) <= relative_error * np.linalg.norm(table)


def test_gelu_and_the_soft_cap():
    x = np.linspace(-30, 30, 333, dtype=np.float32)[None]
    wide = x.astype(np.float64)
    gelu = wide * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3))) / 2
    np.testing.assert_allclose(
        multiply([[1.0]], [x.T], activation="gelu"), gelu, rtol=4 * EPSILON, atol=4 * EPSILON
    )
    capped = run_rows([*x, x[0] + np.inf], lambda ops, rows, cpu: ops.soft_cap(rows, 7.0)).logits()
    np.testing.assert_allclose(capped[:1], 7 * np.tanh(wide / 7), rtol=0, atol=4 * 7 * EPSILON)
    assert np.isnan(capped[1]).all()


def test_routing_breaks_ties_downwards_and_passes_on_a_fault():
    logits = [[1, 3, 1, 1], [0, 0, 0, 0], [0, 1, np.nan, 2]]
    routes = run_rows(logits, lambda ops, x, cpu: ops.route(x, 2, True)).logits()
    assert routes[:2, :2].tolist() == [[0, 1], [0, 1]]
    np.testing.assert_allclose(routes[:2, 2:], scipy.special.softmax([[1, 3], [0, 0]], 1), rtol=4 * EPSILON)
    assert np.isnan(routes[2, 2:]).all()


def test_rms_norm():
    x, weight = normal(5, 77), normal(77)
    found = run_rows(x, lambda ops, rows, cpu: ops.norm(rows, weight, 1e-5)).logits()
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 1e-5) * weight
    np.testing.assert_allclose(found, expected, rtol=8 * EPSILON)


def test_rotary_angles_are_right_far_into_the_context():
    frequencies = np.array([1.0, 0.37, 1e-3, 977.0], np.float32)
    found = run_rows(np.zeros((500, 1)), lambda ops, x, cpu: ops.rotary_angles(frequencies, 1.0)).logits()
    angles = (np.arange(500, dtype=np.float32)[:, None] * frequencies).astype(np.float64)
    np.testing.assert_allclose(found, np.hstack([np.cos(angles), np.sin(angles)]), rtol=0, atol=EPSILON)


def attend(qkv, kv_dtype, heads, kv_heads, head_dim, window=0):
    layer, shape = Attention(0, 0, heads, 0.25, window), CacheShape(kv_dtype, 1, kv_heads, head_dim)
    return run_rows(qkv, lambda ops, x, cpu: ops.attention(x, None, layer), shape)


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("f16", 3e-3), ("int8", 6e-2)])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 2), (6, 2, 20), (7, 1, 64)])
@pytest.mark.parametrize("window", [0, 1, 5, 40])
def test_attention_over_a_pool_full_of_nan(kv_dtype, tolerance, heads, kv_heads, head_dim, window):
    qkv = normal(75, heads + 2 * kv_heads, head_dim)
    queries, keys, values = np.split(qkv.astype(np.float64), [heads, heads + kv_heads], axis=1)
    keys, values = (np.repeat(part, heads // kv_heads, axis=1) for part in (keys, values))
    scores = np.einsum("qhd,khd->hqk", queries, keys) * 0.25 + np.triu(np.full((75, 75), -np.inf), 1)
    scores += np.tril(np.full((75, 75), -np.inf), -(window or 75))
    expected = np.einsum("hqk,khd->qhd", scipy.special.softmax(scores, axis=-1), values)
    program = attend(qkv.reshape(75, -1), kv_dtype, heads, kv_heads, head_dim, window)
    assert program.faults == []
    np.testing.assert_allclose(program.logits(), expected.reshape(75, -1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kv_dtype", "value"), [("f16", 1e5), ("f16", -np.inf), ("int8", np.nan), ("int8", np.inf)]
)
@pytest.mark.parametrize("column", [16, 32])
def test_a_key_or_value_that_cannot_be_stored_spoils_only_later_tokens(kv_dtype, value, column):
    qkv = normal(12, 48)
    qkv[5, column] = value
    program = attend(qkv, kv_dtype, 1, 1, 16)
    assert program.faults == [5]
    assert np.isfinite(program.logits()).all(1).tolist() == [True] * 5 + [False] * 7


@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_quantizers_pass_on_what_is_not_finite(quantization, value):
    x, weights = normal(3, 100), normal(4, 100)
    x[1, 70] = value
    assert np.isnan(multiply(x, [weights], quantization)).all(1).tolist() == [False, True, False]
    weights[2, 3] = value
    assert np.isnan(multiply(normal(3, 100), [weights], quantization)[:, 2]).all()


def test_an_overflow_in_a_norm_is_not_a_row_of_zeros():
    found = run_rows([[1e30, 1.0]], lambda ops, x, cpu: ops.norm(x, np.ones(2, np.float32), 1e-5)).logits()
    assert np.isnan(found).all()


def test_log_probabilities_and_their_order():
    logits = 5 * normal(1000)
    logits[[700, 30]] = logits.max() + 1
    ((token, logprob, top, _),) = with_logits(logits).sample([SampleRequest(0, top_logprobs=20)])
    expected = scipy.special.log_softmax(logits.astype(np.float64))
    assert token == 30
    assert [token for token, _ in top] == np.argsort(-logits, kind="stable")[:20].tolist()
    np.testing.assert_allclose([logprob, *dict(top).values()], expected[[token, *dict(top)]], atol=2e-6)


def test_a_set_that_differs_from_scalar_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(_kernels, "supported_sets", lambda: ["avx512", "avx2", "scalar"])
    monkeypatch.setattr(isa, "_digest", lambda name: name == "avx512")
    assert isa.choose_kernel_set() == "avx2"
    assert "avx512 kernels differ" in caplog.text


def test_the_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("ELINVAR_ISA", "scalar")
    assert CpuBackend(1).description == "scalar kernels on 1 thread"
    monkeypatch.setenv("ELINVAR_ISA", "mmx")
    with pytest.raises(SetupError, match="runs only"):
        CpuBackend(1)
