"""Each GPU operation against the CPU's. Without a GPU, the kernels run in Triton's interpreter."""

import random
from typing import get_args

import gguf
import ml_dtypes
import numpy as np
import pytest

from elinvar.backend.base import Activation, Attention, CacheShape, PackedMatrix, SampleRequest, Span
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.devices import open_backend
from elinvar.backend.ops.linear import Clamp
from elinvar.checkpoint.quantized import block_dtype
from elinvar.errors import SetupError
from tests.backend.cpu.test_arithmetic import normal
from tests.support.programs import run_rows

pytest.importorskip("triton")

# A relative error of a few roundings to the type that the inputs are multiplied in.
FORMATS = {
    "f32": 1e-5,
    "f16": 1e-3,
    "bf16": 1e-2,
    "int8": 1e-3,
    "int4": 1e-3,
    "Q8_0": 1e-3,
    "Q4_0": 1e-3,
    "MXFP4": 1e-3,
}


@pytest.fixture(scope="module")
def cuda():
    return open_backend("cuda", 1)


def pack(backend, format, *parts):
    if format.isupper():
        kind = gguf.GGMLQuantizationType[format]
        parts = [
            gguf.quantize(part, kind).view(block_dtype(format, *gguf.GGML_QUANT_SIZES[kind]))
            for part in parts
        ]
    elif "f" in format:
        parts = [
            part.astype({"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}[format])
            for part in parts
        ]
    return backend.pack(parts, format if "int" in format else "none", gated=len(parts) == 2)


def assert_close(cuda, rows, operation, tolerance, shape=None):
    """`operation(backend)` packs its weights, and returns what is run."""
    found, expected = (
        run_rows(rows, lambda ops, x, _, run=operation(backend): run(ops, x), shape, backend).logits()  # noqa: B008
        for backend in (cuda, CpuBackend(1))
    )
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_linear_layers(cuda, format):
    def operation(backend):
        up, down = (
            pack(backend, format, normal(96, 160), normal(96, 160, seed=1)),
            pack(backend, format, normal(160, 96)),
        )
        return lambda ops, x: ops.linear(ops.linear(x, up, normal(192), None, "silu"), down, normal(160), x)

    assert_close(cuda, normal(67, 160), operation, 3 * FORMATS[format])


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations(cuda, activation):
    rows = normal(3, 8)

    def operation(backend):
        matrix = pack(backend, "f32", normal(40, 8))
        return lambda ops, x: ops.linear(x, matrix, activation=activation)

    assert_close(cuda, rows, operation, 1e-5)
    rows[1, 0] = -np.inf
    logits = run_rows(rows, lambda ops, x, _: operation(cuda)(ops, x), backend=cuda).logits()
    assert np.isfinite(logits).sum(1).tolist() == [40, 0, 40]


@pytest.mark.parametrize("format", ["bf16", "int8", "Q8_0", "Q4_0", "MXFP4"])
def test_embedding(cuda, format):
    def operation(backend):
        table, positions = pack(backend, format, normal(70, 1056)), pack(backend, "f16", normal(11, 1056))
        return lambda ops, x: ops.embed(table, 3.0, positions, 2)

    assert_close(cuda, normal(9, 1), operation, 1e-6)


@pytest.mark.parametrize(
    "run",
    [
        lambda ops, x: ops.norm(x, normal(77), 1e-5),
        lambda ops, x: ops.norm(x, normal(77), 1e-5, normal(77, seed=1), x),
        lambda ops, x: ops.soft_cap(x, 0.7),
        lambda ops, x: ops.rotary_angles(np.array([1, 0.37, 977], np.float32), 1.1),
        lambda ops, x: ops.route(x, 3, False),
        lambda ops, x: ops.route(ops.soft_cap(x, 0.01), 5, True),
    ],
)
def test_rows(cuda, run):
    assert_close(cuda, normal(6, 77), lambda backend: run, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["f16", "int4"])
def test_experts(cuda, format):
    def operation(backend):
        router = pack(backend, "f32", normal(3, 40))
        ups, downs = (
            [pack(backend, format, normal(40, 40, seed=seed + kind)) for seed in range(3)] for kind in (0, 9)
        )

        def run(ops, x):
            routes = ops.route(ops.linear(x, router), 2, True)
            return ops.mix_experts(
                ops.expert_linear(ops.expert_linear(x, routes, ups, "gelu"), routes, downs), routes, x
            )

        return run

    assert_close(cuda, normal(110, 40), operation, 1e-2)


@pytest.mark.slow
def test_clamped_experts_with_biases(cuda):
    def operation(backend):
        ups = [pack(backend, "MXFP4", normal(40, 64, seed=seed), normal(40, 64, seed=9)) for seed in range(5)]
        biases = [normal(80, seed=seed) for seed in range(5)]

        def run(ops, x):
            routes = ops.route(x, 2, True, experts=5)
            return ops.mix_experts(ops.expert_linear(x, routes, ups, "silu", biases, Clamp(7, 1.702)), routes)

        return run

    assert_close(cuda, normal(4, 64), operation, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("kv_dtype", "window", "cap"), [("f16", 0, 0.0), ("int8", 37, 2.0)])
def test_attention(cuda, kv_dtype, window, cap):
    layer = Attention(0, 0, 10, 0.25, window, cap, normal(20), normal(20, seed=1), 1e-6)

    def run(ops, x):
        return ops.attention(x, ops.rotary_angles(np.linspace(0.01, 1, 8, dtype=np.float32), 1.0), layer)

    assert_close(cuda, normal(70, 14 * 20), lambda backend: run, 5e-3, CacheShape(kv_dtype, 1, 2, 20))


@pytest.mark.slow
def test_parts_of_a_long_context_join_alike_in_prefill_and_decode(cuda):
    rows, shape, layer = normal(530, 3 * 16), CacheShape("f16", 1, 1, 16), Attention(0, 0, 1, 0.25, 500)
    program = run_rows(rows, lambda ops, x, _: ops.attention(x, None, layer), shape, cuda)
    prefilled = program.logits()
    expected = run_rows(rows, lambda ops, x, _: ops.attention(x, None, layer), shape).logits()
    np.testing.assert_allclose(prefilled, expected, rtol=0, atol=2e-3)
    positions = [3, 499, 511, 512, 529]
    program.step([Span([at], at, 1, [list(range(17))[::-1]]) for at in positions])
    assert program.logits().tobytes() == prefilled[positions].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_dtype", "value", "column"), [("f16", 1e5, 16), ("f16", np.nan, 32), ("int8", np.inf, 32)]
)
def test_a_fault_spoils_only_later_tokens(cuda, kv_dtype, value, column):
    qkv = normal(12, 48)
    qkv[5, column] = value
    program = run_rows(
        qkv,
        lambda ops, x, _: ops.attention(x, None, Attention(0, 0, 1, 0.25)),
        CacheShape(kv_dtype, 1, 1, 16),
        cuda,
    )
    assert program.faults == [5]
    assert np.isfinite(program.logits()).all(1).tolist() == [True] * 5 + [False] * 7


@pytest.mark.slow
def test_sampling_draws_the_cpus_tokens(cuda):
    logits = np.stack([3 * normal(1500), normal(1500).round(), np.full(1500, np.inf)])
    rng, ids = random.Random(0), np.array([4, 1400, 4, logits[0].argmax()], np.int32)
    options = [
        {"top_k": 40},
        {"top_p": 0.8},
        {"min_p": 0.05},
        {"typical_p": 0.7},
        {"temperature": 0},
        {"token": 1200},
        {"processed_logprobs": True},
        {"repetition_penalty": 1.5, "repeated": ids},
        {"biased": ids, "biases": np.array([5, 9, 4, -np.inf], np.float32)},
        {"allowed": np.arange(188, dtype=np.uint8)},
    ]
    requests = [
        SampleRequest(2),
        SampleRequest(1, 1200, top_logprobs=0),
        SampleRequest(0, allowed=np.zeros(188, np.uint8)),
        SampleRequest(0, top_k=1, temperature=1, top_logprobs=3, processed_logprobs=True),
    ]
    for index in range(50):
        settings = {
            name: value for option in rng.sample(options, rng.randint(0, 3)) for name, value in option.items()
        }
        requests.append(
            SampleRequest(
                index % 2, temperature=0.9, seed=rng.getrandbits(64), position=index, top_logprobs=3
            )._replace(**settings)
        )
    found, expected = (
        run_rows(logits, lambda ops, x, _: x, backend=backend).sample(requests) for backend in (cuda, None)
    )
    for (token, logprob, top, rank), (its_token, its_logprob, its_top, its_rank) in zip(
        found, expected, strict=True
    ):
        assert rank == its_rank
        assert [token, *dict(top)] == [its_token, *dict(its_top)]
        np.testing.assert_allclose(
            [logprob, *dict(top).values()], [its_logprob, *dict(its_top).values()], atol=1e-5
        )


def test_a_weight_format_without_kernels_is_refused_by_name(cuda):
    with pytest.raises(SetupError, match="no weight format q4_k"):
        cuda.place(PackedMatrix(np.zeros(64, np.uint8), "q4_k", 1, 256))
