"""Block-quantized weights keep every value, their size, and exact integer products, in every kernel set."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from elinvar.backend.cpu import CpuBackend, _kernels
from elinvar.checkpoint import quantized
from tests.support.gguf_files import NATIVE_TYPES, random_blocks
from tests.support.programs import run_rows

OUTPUTS, INPUTS = 70, 512
GROUPED = {"U4G32": (4, 32), "U4G128": (4, 128), "U8G32": (8, 32), "U8G128": (8, 128)}
INTEGERS = [*NATIVE_TYPES, *GROUPED]


def stored_and_values(kind):
    rng = np.random.default_rng(0)
    if kind in NATIVE_TYPES:
        number = gguf.GGMLQuantizationType[kind]
        data = random_blocks(kind, (OUTPUTS, INPUTS), rng)
        return data.view(quantized.block_dtype(kind, *gguf.GGML_QUANT_SIZES[number])), gguf.dequantize(
            data, number
        )
    bits, size = GROUPED.get(kind, (8, 64))
    levels = rng.integers(2**bits, size=(OUTPUTS, INPUTS), dtype=np.uint8)
    scales = rng.standard_normal((OUTPUTS, INPUTS // size), np.float32)
    if kind == "FP8":
        levels[levels & 127 == 127] = 1
        values = levels.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales.repeat(size, 1)
        return quantized.join_fp8(levels, scales), values
    zeros = rng.integers(2**bits, size=scales.shape, dtype=np.uint8)
    values = (levels.astype(np.float32) - zeros.repeat(size, 1)) * scales.repeat(size, 1)
    return quantized.join_integers(levels, scales, zeros, bits), values


@pytest.fixture(params=_kernels.supported_sets())
def backend(request, monkeypatch):
    monkeypatch.setenv("ELINVAR_ISA", request.param)
    made = CpuBackend(2)
    assert made.description.startswith(request.param)
    return made


def products(rows, matrix, backend):
    return run_rows(rows, lambda ops, x, cpu: ops.linear(x, matrix), backend=backend).logits()


@pytest.mark.parametrize("kind", [*INTEGERS, "FP8"])
def test_every_value_is_kept_at_its_own_size(kind, backend):
    stored, values = stored_and_values(kind)
    matrix = backend.pack([stored], "none")
    assert matrix.data.size / 128 <= stored.nbytes / OUTPUTS
    assert (quantized.to_floats(stored) == values).all()
    assert (run_rows(values, lambda ops, x, cpu: ops.embed(matrix), backend=backend).logits() == values).all()
    # A power of two is rounded to itself.
    assert (products(np.eye(INPUTS), matrix, backend) == values.T).all()


@pytest.mark.parametrize("kind", INTEGERS)
def test_products_are_those_of_the_rounded_inputs_whatever_the_other_rows(kind, backend):
    stored, values = stored_and_values(kind)
    rows = np.random.default_rng(1).standard_cauchy((11, INPUTS)).astype(np.float32)
    steps = rows.reshape(11, -1, 32).astype(np.float64)
    scales = 2 ** np.ceil(np.log2(abs(steps).max(2, keepdims=True) / 127))
    rounded = ((steps / scales).round() * scales).reshape(rows.shape)
    matrix = backend.pack([stored], "none")
    found = products(rows, matrix, backend)
    assert (abs(found - rounded @ values.T) <= 1e-6 * (abs(rounded) @ abs(values.T))).all()
    assert (products(rows[6:7], matrix, backend) == found[6]).all()


@pytest.mark.parametrize("kind", NATIVE_TYPES)
def test_the_largest_levels_and_inputs_do_not_saturate(kind, backend):
    number = gguf.GGMLQuantizationType[kind]
    data = random_blocks(kind, (2, 256), np.random.default_rng(0), filling=255)
    matrix = backend.pack([data.view(quantized.block_dtype(kind, *gguf.GGML_QUANT_SIZES[number]))], "none")
    rows = np.array([[127] * 256, [-127] * 256], np.float32)
    np.testing.assert_allclose(
        products(rows, matrix, backend), rows @ gguf.dequantize(data, number).T, rtol=1e-4
    )


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(fault, backend):
    rows = np.ones((2, INPUTS), np.float32)
    rows[0, 100] = fault
    for kind in ("Q4_K", "Q6_K", "U4G128"):
        spoilt, clean = products(rows, backend.pack([stored_and_values(kind)[0]], "none"), backend)
        assert not np.isfinite(spoilt).any()
        assert np.isfinite(clean).all()


def test_fp8s_nan_is_passed_on():
    levels = np.ones((2, 64), np.uint8)
    levels[0, 5] = 127
    backend = CpuBackend(1)
    matrix = backend.pack([quantized.join_fp8(levels, np.ones((2, 1)))], "none")
    assert np.isnan(products(np.ones((1, 64)), matrix, backend)).tolist() == [[True, False]]
