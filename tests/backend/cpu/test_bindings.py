"""No call from Python reaches outside the buffers that it gave."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from elinvar.backend.base import BLOCK_SIZE, Attention, SampleRequest, Span
from elinvar.backend.cpu import _kernels
from elinvar.backend.weights import PANEL
from tests.support.programs import run_rows, with_logits

F32 = "f32"
F16 = _kernels.KvFormat.f16

# The slots of `new_program`.
WIDE, NARROW, NARROW_TOO, QKV, OUTPUTS, FANOUT_2, FANOUT_4, FANOUT_5 = range(8)


def ids(*values):
    return np.array(values, np.int32)


def matrix(outputs, inputs):
    return _kernels.Matrix(
        np.zeros(_kernels.matrix_bytes(F32, outputs, inputs), np.uint8), F32, outputs, inputs
    )


def ones(count):
    return np.ones(count, np.float32)


def new_program():
    program = _kernels.Program(_kernels.Device("scalar", 1))
    program.add_cache(np.zeros(_kernels.block_bytes(F16, 1, 1, 8), np.uint8), F16, 1, 1, 8)
    for width in (200, 8, 8, 24):
        program.add_slot(width, False, 1)
    program.add_slot(8, True, 1)
    for fanout in (2, 4, 5):
        program.add_slot(8, False, fanout)
    return program


def test_only_independent_linear_layers_can_be_joined():
    def add_linear(out, x, joins):
        attributes = {"matrices": [matrix(8, 8)], "gated": 0, "activation": "none"}
        program.add_node("linear", out, {"x": x}, attributes, joins)

    program = new_program()
    with pytest.raises(ValueError, match="no operation to join"):
        add_linear(1, 2, True)
    add_linear(1, 2, False)
    spare = program.add_slot(8, False, 1)
    for out, x in ((spare, 1), (2, spare), (1, spare)):
        with pytest.raises(ValueError, match="must be independent"):
            add_linear(out, x, True)
    with pytest.raises(ValueError, match="only a linear layer"):
        program.add_node("soft_cap", spare, {"x": 2}, {"cap": 1.0}, True)
    with pytest.raises(ValueError, match="too many layers"):
        for _ in range(_kernels.MOST_JOINED):
            add_linear(program.add_slot(8, False, 1), 2, True)


def valid_node(op):
    """The output, the inputs and the attributes of a node that passes its check."""
    attention = {
        name: value for name, value in Attention(0, 0, 1, 1.0)._asdict().items() if value is not None
    }
    return {
        "embed": (NARROW, {}, {"table": matrix(4, 8), "scale": 1.0}),
        "norm": (WIDE, {"x": WIDE}, {"weight": ones(200), "epsilon": 1e-5}),
        "linear": (
            NARROW,
            {"x": NARROW_TOO},
            {"matrices": [matrix(8, 8)], "gated": False, "activation": "none"},
        ),
        "route": (NARROW, {"logits": WIDE}, {"top_k": 4, "normalized": True}),
        "mix_experts": (NARROW, {"results": FANOUT_4, "routes": NARROW_TOO}, {}),
        "soft_cap": (NARROW, {"x": NARROW_TOO}, {"cap": 1.0}),
        "rotary_angles": (NARROW, {}, {"frequencies": ones(4), "scale": 1.0}),
        "attention": (NARROW, {"qkv": QKV}, attention),
        "output_rows": (OUTPUTS, {"x": NARROW}, {}),
        "columns": (NARROW, {"x": WIDE}, {"start": 192, "stop": 200}),
    }[op]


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


def test_python_and_the_kernels_agree_on_the_sizes():
    assert _kernels.BLOCK_SIZE == BLOCK_SIZE
    assert _kernels.PANEL == PANEL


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
    "bad_request",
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
def test_bad_sample_requests(bad_request):
    with pytest.raises(ValueError):
        with_logits([0.0, 1.0, 2.0]).sample([bad_request])


@pytest.mark.parametrize(
    ("op", "out", "inputs", "attributes", "message"),
    [
        ("embed", 99, {}, {}, "no such slot"),
        ("embed", NARROW, {}, {"table": matrix(4, 200)}, "embedding table"),
        ("embed", NARROW, {}, {"positions": matrix(4, 200)}, "table of positions"),
        ("embed", FANOUT_2, {}, {}, "embedding table"),
        ("norm", NARROW, {}, {}, "differ in shape"),
        ("norm", WIDE, {}, {"weight": ones(8)}, "wrong size of weight"),
        ("norm", WIDE, {}, {"bias": ones(8)}, "wrong size of bias"),
        ("norm", WIDE, {"residual": NARROW}, {}, "differ in shape"),
        ("linear", NARROW, {}, {"matrices": [matrix(200, 8)]}, "output does not fit"),
        ("linear", NARROW, {}, {"matrices": [matrix(8, 200)]}, "input does not fit"),
        ("linear", NARROW, {}, {"matrices": []}, "one matrix"),
        ("linear", NARROW, {"residual": WIDE}, {}, "differ in shape"),
        ("linear", NARROW, {}, {"bias": ones(200)}, "wrong size of bias"),
        ("linear", NARROW, {}, {"activation": "mish"}, "no activation mish"),
        ("linear", OUTPUTS, {}, {}, "only the output rows"),
        ("linear", NARROW, {"x": FANOUT_2}, {}, "other experts"),
        ("linear", FANOUT_5, {"routes": NARROW}, {}, "routes do not fit"),
        (
            "linear",
            FANOUT_4,
            {"routes": NARROW},
            {"matrices": [matrix(8, 8), matrix(8, 9)]},
            "input does not fit",
        ),
        ("route", WIDE, {"logits": NARROW}, {"top_k": 100}, "routes do not fit"),
        ("route", NARROW, {}, {"top_k": 5}, "routes do not fit"),
        ("mix_experts", NARROW, {"results": FANOUT_5}, {}, "routes do not fit"),
        ("mix_experts", WIDE, {}, {}, "experts' results"),
        ("soft_cap", NARROW, {"x": WIDE}, {}, "differ in shape"),
        ("rotary_angles", NARROW, {}, {"frequencies": ones(100)}, "angles"),
        ("attention", NARROW, {"qkv": NARROW}, {}, "attention heads"),
        ("attention", NARROW, {}, {"group": 1}, "no such cache group"),
        ("attention", NARROW, {}, {"layer": 1}, "no such layer"),
        ("attention", NARROW, {"angles": WIDE}, {}, "angles do not fit"),
        ("attention", NARROW, {}, {"key_weight": ones(2)}, "wrong size of key_weight"),
        ("attention", NARROW, {}, {"window": 2**31}, "32 bits"),
        ("output_rows", OUTPUTS, {"x": WIDE}, {}, "output rows"),
        ("columns", NARROW, {}, {"start": 193, "stop": 201}, "outside the input"),
        ("columns", NARROW, {}, {"start": 191}, "does not fit the columns"),
        ("soft_cap", NARROW, {"y": NARROW}, {}, "soft_cap has no input y"),
        ("soft_cap", NARROW, {}, {"limit": 1.0}, "soft_cap has no attribute limit"),
        ("soft_cap", NARROW, {}, {"cap": "high"}, "soft_cap needs.* the attribute cap"),
        ("soft_cap", NARROW, {}, {"cap": object()}, "an attribute must be"),
    ],
)
def test_a_node_with_one_thing_wrong(op, out, inputs, attributes, message):
    program = new_program()
    valid_out, valid_inputs, valid_attributes = valid_node(op)
    program.add_node(op, valid_out, valid_inputs, valid_attributes)
    with pytest.raises(ValueError, match=message):
        program.add_node(op, out, valid_inputs | inputs, valid_attributes | attributes)


def test_a_node_without_its_input():
    with pytest.raises(ValueError, match="soft_cap needs the input x"):
        new_program().add_node("soft_cap", NARROW, {}, {"cap": 1.0})


@pytest.mark.parametrize(("format", "message"), [(F32, "size of this matrix"), ("q9", "no weight format q9")])
def test_bad_matrices(format, message):
    with pytest.raises(ValueError, match=message):
        _kernels.Matrix(np.zeros(64, np.uint8), format, 64, 64)


@pytest.mark.parametrize(("row_bytes", "short_by"), [(31, 0), (32, 1)])
def test_packing_checks_both_buffers(row_bytes, short_by):
    out = np.zeros(_kernels.matrix_bytes(F32, 3, 8) - short_by, np.uint8)
    parts = [np.zeros((3, row_bytes), np.uint8)]
    with pytest.raises(ValueError):
        _kernels.Device("scalar", 1).pack(parts, parts, F32, 8, False, F32, out)


def test_a_paused_run_cannot_be_misused():
    program = new_program()
    program.add_pause()
    program.run([Span([5], 0, 0, [[0]])])
    with pytest.raises(ValueError, match="do not fill"):
        program.write(NARROW, np.zeros((2, 8), np.float32))
    program.add_node("embed", *valid_node("embed"))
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

    def run_many():
        for _ in range(200):
            assert program.step([span]) == ([], [])
            assert (program.logits() == rows).all()

    with ThreadPoolExecutor(3) as pool:
        for caller in [pool.submit(run_many) for _ in range(3)]:
            caller.result()
