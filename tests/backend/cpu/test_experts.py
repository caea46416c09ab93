"""Routers, experts and MXFP4: against NumPy in float64, and bit for bit on every kernel set."""

import gguf
import numpy as np
import pytest
import scipy.special
import xxhash

from elinvar.backend.cpu import CpuBackend, _kernels, backend
from elinvar.backend.ops.linear import Clamp
from elinvar.checkpoint import quantized
from tests.backend.cpu.test_arithmetic import EPSILON, normal
from tests.support.programs import run_rows


@pytest.fixture(scope="module")
def backends():
    with pytest.MonkeyPatch.context() as patch:
        made = []
        for kernel_set in _kernels.supported_sets():
            patch.setattr(backend, "choose_kernel_set", lambda name=kernel_set: name)
            made.append(CpuBackend(1))
    return made


@pytest.fixture
def run(backends):
    """Gives the rows on which all kernel sets agree."""

    def run(rows, operation):
        first, *others = (run_rows(rows, operation, backend=each).logits() for each in backends)
        for other in others:
            assert np.array_equal(np.isnan(other), np.isnan(first))
            assert np.nan_to_num(other).tobytes() == np.nan_to_num(first).tobytes()
        return first

    return run


def mxfp4(outputs, inputs, seed=0):
    rng = np.random.default_rng([seed, outputs, inputs])
    blocks = rng.integers(0, 256, (outputs, inputs // 32, 17), np.uint8)
    blocks[..., 0] = rng.integers(118, 126, blocks.shape[:2])
    return as_mxfp4(blocks)


def as_mxfp4(blocks):
    return blocks.reshape(len(blocks), -1).view(quantized.block_dtype("MXFP4", 32, 17))


def test_mxfp4_keeps_every_value_under_every_scale_in_17_bytes_for_32(run):
    blocks = np.empty((253, 2, 17), np.uint8)
    blocks[..., 0] = np.arange(253)[:, None]
    blocks[..., 1:] = np.random.default_rng(0).permutation(16) * 16 + np.arange(16)
    table = as_mxfp4(blocks)
    found = run(np.zeros((253, 1)), lambda ops, x, cpu: ops.embed(cpu.pack([table], "none")))
    assert np.array_equal(found, gguf.dequantize(table.view(np.uint8), gguf.GGMLQuantizationType.MXFP4))
    assert len(CpuBackend(1).pack([table], "none").data) == 256 * 2 * 17


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 32), (7, 65, 96), (101, 70, 2880)])
def test_mxfp4_is_multiplied_as_exact_integers(run, rows, outputs, inputs):
    # These inputs are int8 already, and these scales leave every partial sum a float.
    x = np.random.default_rng(0).integers(-127, 128, (rows, inputs)).astype(np.float32)
    x[:, ::32] = 127
    weights = mxfp4(outputs, inputs)
    exponents = weights.view(np.uint8)[:, ::17]
    exponents[:] = 126 + exponents % 3
    found = run(x, lambda ops, rows, cpu: ops.linear(rows, cpu.pack([weights], "none")))
    assert np.array_equal(found, x.astype(np.float64) @ quantized.to_floats(weights).T)


def test_mxfp4_gives_the_same_bits_for_any_rows_and_passes_on_a_nan_scale(run):
    x, weights = normal(3, 96), mxfp4(9, 96)
    weights.view(np.uint8)[4, 17] = 255
    whole = run(x, lambda ops, rows, cpu: ops.linear(rows, cpu.pack([weights], "none")))
    part = run(x, lambda ops, rows, cpu: ops.linear(rows, cpu.pack([weights], "none", kept=[range(1, 4)])))
    assert part.tobytes() == whole[:, 1:4].tobytes()
    assert np.isfinite(whole).all(0).tolist() == [output != 4 for output in range(9)]


def test_the_layout_of_mxfp4_that_converted_models_store():
    blocks = (np.arange(70 * 3 * 17) * 37 % 251).astype(np.uint8).reshape(70, 3, 17)
    assert xxhash.xxh3_64_hexdigest(CpuBackend(1).pack([as_mxfp4(blocks)], "none").data) == "10082f355ffdd615"


def test_relu_squared_and_the_clamped_swiglu(run):
    gates = np.linspace(-12, 12, 333, dtype=np.float32)[:, None]
    values = np.random.default_rng(0).permutation(gates)
    x = [[1.0], [-3e38]]

    squared = run(x, lambda ops, rows, cpu: ops.linear(rows, cpu.pack([gates], "none"), activation="relu2"))
    assert np.array_equal(squared[0], np.maximum(gates[:, 0], 0) ** 2)

    def swiglu(ops, rows, cpu):
        matrix = cpu.pack([gates, values], "none", gated=True)
        return ops.linear(rows, matrix, activation="silu", clamp=Clamp(7.0, 1.702))

    clamped = run(x, swiglu)
    low = np.minimum(gates[:, 0].astype(np.float64), 7)
    expected = low * scipy.special.expit(1.702 * low) * (values[:, 0].clip(-7, 7) + 1)
    np.testing.assert_allclose(clamped[0], expected, rtol=40 * EPSILON)
    # Neither hides an overflow.
    assert np.isnan(squared[1, -1]) and np.isnan(clamped[1, -1]) and np.isnan(clamped[1, 0])


@pytest.mark.parametrize(("groups", "top_groups"), [(1, 1), (7, 2), (35, 3)])
@pytest.mark.parametrize("normalized", [False, True])
def test_a_sigmoid_router_chooses_with_its_bias_and_weighs_without(run, groups, top_groups, normalized):
    logits, bias, factors = normal(40, 71), normal(70) / 4, normal(70, seed=1)
    logits[:, 70] = 9
    settings = {"groups": groups, "top_groups": top_groups, "epsilon": 0.01, "scale": 2.5}
    routes = run(
        logits,
        lambda ops, x, cpu: ops.route(
            x, 5, normalized, experts=70, sigmoid=True, choice_bias=bias, expert_scales=factors, **settings
        ),
    )
    shares = scipy.special.expit(logits[:, :70].astype(np.float64))
    merits = (shares + bias).reshape(40, groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(merits)[..., -2:].sum(2)))
    merits[ranks >= top_groups] = -np.inf
    chosen = np.sort(np.argsort(-merits.reshape(40, 70))[:, :5])
    weights = np.take_along_axis(shares, chosen, 1)
    if normalized:
        weights /= weights.sum(1, keepdims=True) + 0.01
    assert np.array_equal(routes[:, :5], chosen)
    np.testing.assert_allclose(routes[:, 5:], weights * 2.5 * factors[chosen], rtol=12 * EPSILON)


def test_a_sigmoid_router_breaks_ties_downwards_and_passes_on_a_fault(run):
    logits = [[0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, np.inf, 2, 0, 0]]
    routes = run(logits, lambda ops, x, cpu: ops.route(x, 1, False, sigmoid=True, groups=3))
    assert routes[:2, 0].tolist() == [0, 2]
    assert np.isnan(routes[2, 1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"experts": 13}, "routes do not fit"),
        ({"sigmoid": True, "groups": 5}, "groups do not fit"),
        ({"sigmoid": True, "groups": 6}, "groups do not fit"),
        ({"sigmoid": True, "groups": 0}, "groups do not fit"),
        ({"groups": 2}, "only sigmoids"),
        ({"sigmoid": True, "choice_bias": normal(11)}, "wrong size of choice_bias"),
    ],
)
def test_a_router_that_does_not_fit_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        run_rows(normal(1, 12), lambda ops, x, cpu: ops.route(x, 3, True, **settings))


@pytest.mark.parametrize("format", ["none", "int8", "int4", "mxfp4"])
@pytest.mark.parametrize("gated", [False, True])
def test_an_expert_gives_the_bits_of_a_plain_layer(run, format, gated):
    # Each expert gets more rows than one block holds.
    x = normal(170, 96)
    make = mxfp4 if format == "mxfp4" else normal
    parts = [[make(70, 96, seed=2 * expert + part) for part in range(1 + gated)] for expert in range(3)]
    biases = [normal(70 * (1 + gated), seed=expert) for expert in range(3)]
    activation, clamp = ("silu", Clamp(2.0, 1.5)) if gated else ("relu2", None)

    def pack(cpu, expert):
        return cpu.pack(parts[expert], "none" if format == "mxfp4" else format, gated)

    def routed(ops, rows, cpu):
        routes = ops.route(rows, 2, True, experts=3)
        return ops.expert_linear(rows, routes, [pack(cpu, e) for e in range(3)], activation, biases, clamp)

    def plain(expert):
        return run(
            x,
            lambda ops, rows, cpu: ops.linear(
                rows, pack(cpu, expert), biases[expert], None, activation, clamp
            ),
        )

    chosen = np.sort(np.argsort(-x[:, :3])[:, :2])  # [tokens, 2]
    expected = np.stack([plain(expert) for expert in range(3)])[chosen, np.arange(170)[:, None]]
    assert run(x, routed).tobytes() == expected.tobytes()


def test_a_shared_expert_is_weighed_by_the_sigmoid_of_the_last_logit(run):
    x = normal(9, 70)

    def mixed(ops, rows, cpu):
        routes = ops.route(rows, 1, True, experts=1)
        results = ops.expert_linear(rows, routes, [cpu.pack([np.eye(70, dtype=np.float32) * 3], "none")])
        return ops.mix_experts(results, routes, rows, rows, rows)

    expected = x * (1 + scipy.special.expit(x[:, -1:].astype(np.float64)) + 3)
    np.testing.assert_allclose(run(x, mixed), expected, rtol=6 * EPSILON)


@pytest.mark.parametrize("kept", [None, [range(64, 4200)]])
def test_a_table_is_widened_in_runs_to_the_same_bytes(kept):
    stored = mxfp4(4300, 96)
    widened = []

    def widen(rows):
        widened.append(len(rows))
        return quantized.to_floats(rows)

    cpu = CpuBackend(1)
    found = cpu.pack([stored], "int8", kept=kept, widen=widen)
    expected = cpu.pack([quantized.to_floats(stored)], "int8", kept=kept)
    assert (found.outputs, found.inputs) == (expected.outputs, expected.inputs)
    assert found.data.tobytes() == expected.data.tobytes()
    assert max(widened) == 2048
