"""An adapter's deltas against NumPy in float64, and its checks."""

import ml_dtypes
import numpy as np
import pytest

from elinvar.backend.base import Span, Variant
from elinvar.backend.cpu import CpuBackend, _kernels
from elinvar.backend.weights import Factors, PackedMatrix, Site
from tests.backend.cpu.test_arithmetic import EPSILON, normal


def compiled(x, weights, sites, gated=False, in_pieces=False):
    """A program whose token i is row i of `x`."""
    cpu = CpuBackend(2)
    table = cpu.pack([x], "none")
    pieces = [cpu.pack([part], "none") for part in weights]
    matrix = (
        PackedMatrix.of_pieces(pieces, gated) if in_pieces else cpu.pack(weights, "none", gated)
    ).with_sites(sites)
    return cpu.compile(lambda ops: ops.linear(ops.embed(table), matrix), [], [])


def run(program, adapters):
    program.step([Span([row], 0, 1, [], variant=Variant("", name)) for row, name in enumerate(adapters)])
    return program.logits()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "rank", "gated"),
    [(1, [1], 1, 1, False), (7, [70, 3, 60], 515, 17, False), (101, [45, 45], 63, 8, True)],
)
def test_each_row_gets_its_own_deltas_within_the_error_bound(dtype, rows, outputs, inputs, rank, gated):
    x = normal(rows, inputs)
    weights = [normal(size, inputs, seed=site) for site, size in enumerate(outputs)]
    program = compiled(x, weights, [Site(*each) for each in enumerate(outputs)], gated)
    base = run(program, [""] * rows)
    adapters = {"": {}, "a": {}, "b": {}}
    for site, size in enumerate(outputs):
        for name in "ab" if site != 1 else "a":
            a, b = (normal(*shape, seed=ord(name) + site) for shape in ((rank, inputs), (size, rank)))
            adapters[name][site] = Factors(a.astype(dtype), b.astype(dtype), -0.75)
    for name in "ab":
        program.add_adapter(name, adapters[name])
    names = [["a", "b", "a", ""][row % 4] for row in range(rows)]
    found = run(program, names)

    for row, name in enumerate(names):
        sums, sizes = [], []
        for site, matrix in enumerate(weights):
            a, b, scale = adapters[name].get(site, (np.zeros((1, inputs)), np.zeros((len(matrix), 1)), 0))
            a, b = a.astype(np.float64), b.astype(np.float64)
            sums.append((matrix + scale * b @ a) @ x[row])
            sizes.append((abs(matrix) + abs(b) @ abs(a)) @ abs(x[row]))
        join = (lambda parts: parts[0] * parts[1]) if gated else np.concatenate
        assert (abs(found[row] - join(sums)) <= 2 * (inputs + rank + 3) * EPSILON * join(sizes)).all()
        if not name:
            assert found[row].tobytes() == base[row].tobytes()
    assert run(program, names[:1]).tobytes() == found[0].tobytes()

    in_pieces = compiled(x, weights, [Site(*each) for each in enumerate(outputs)], gated, in_pieces=True)
    for name in "ab":
        in_pieces.add_adapter(name, adapters[name])
    assert run(in_pieces, names).tobytes() == found.tobytes()


def test_what_does_not_fit_is_refused():
    x = normal(1, 8)
    program = compiled(x, [normal(4, 8)], [Site(0, 4)])
    for name, (a, b) in {
        "inputs": (normal(2, 9), normal(4, 2)),
        "outputs": (normal(2, 8), normal(5, 2)),
    }.items():
        program.add_adapter(name, {0: Factors(a, b, 1.0)})
        with pytest.raises(ValueError, match="does not fit its matrix"):
            run(program, [name])
    with pytest.raises(ValueError, match="not loaded"):
        run(program, ["other"])
    with pytest.raises(ValueError, match="do not have their sizes"):
        program.add_adapter("a", {0: Factors(normal(2, 8), normal(4, 3), 1.0)})
    with pytest.raises(ValueError, match="rank must be"):
        _kernels.Factors(0, 8, 4, False)
    with pytest.raises(ValueError, match="outside its matrix"):
        compiled(x, [normal(4, 8)], [Site(0, 4), Site(1, 1)])
