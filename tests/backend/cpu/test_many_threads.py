"""Work that is cut up for many threads has the bits that one thread gives."""

import random

import gguf
import numpy as np
import pytest

from elinvar import LLM, SamplingParams
from elinvar.backend.base import ALL_MASKED, NOT_FINITE, Attention, CacheShape, SampleRequest, Span
from elinvar.backend.cpu import CpuBackend, _kernels
from elinvar.backend.cpu.stages import plan_stages
from elinvar.backend.ops import record
from tests.support.families import write_family
from tests.support.programs import run_rows

HEADS, DIM = 6, 88
CONTEXT = 1020  # The steps below cross a segment's end.
SINKS = np.linspace(-2, 6, HEADS, dtype=np.float32)
# By name: the cache's KV heads, head size and latent size; the columns of a row; the layer's settings.
LAYERS = {
    "plain": ((2, DIM, 0), (HEADS + 4) * DIM, {}),
    "window": ((2, DIM, 0), (HEADS + 4) * DIM, {"window": 800, "cap": 3.0, "sinks": SINKS}),
    "gates": ((1, DIM, 0), (2 * HEADS + 2) * DIM, {"gate": "elements"}),
    "latent": ((1, DIM, 70), (HEADS + 1) * DIM, {"parts": "qk"}),
}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def attention_program(name, recipe, threads, poisoned=None):
    shape, width, settings = LAYERS[name]
    rows = normal(CONTEXT + 20, width)
    if poisoned:
        rows[poisoned, HEADS * DIM] = np.inf
    backend = CpuBackend(threads)
    table = backend.pack([rows], "none")
    layer = Attention(0, 0, HEADS, 0.3, integer=recipe == "integer", outputs_only=True, **settings)

    def forward(ops):
        angles = ops.rotary_angles(np.array([1, 0.1, 0.01], np.float32), 1)
        return ops.attention(ops.embed(table), angles, layer)

    program = backend.compile(forward, [CacheShape("f16" if recipe == "f16" else "int8", 1, *shape)], [36])
    program.pools[0][:] = 0xFF
    return program


def decode(program):
    """Single tokens, drafts across a segment's end, and a short neighbour that stays whole."""
    blocks = list(range(33))[::-1]
    program.step([Span(list(range(CONTEXT)), 0, 0, [blocks])])
    position = CONTEXT
    results = []
    for count in (1, 1, 3, 1, 9):
        own = Span(list(range(position, position + count)), position, count, [blocks])
        faults, _ = program.step([own, Span([5, 6], 0, 1, [[35]])][: 1 + position % 2])
        results.append((faults, program.logits().tobytes()))
        position += count
    return results


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        (name, recipe)
        for name in LAYERS
        for recipe in ("f16", "int8", "integer")
        if (name, recipe) != ("latent", "integer")
    ],
)
def test_attention_in_parts(name, recipe, monkeypatch):
    expected = decode(attention_program(name, recipe, 1))
    assert decode(attention_program(name, recipe, 9)) == expected
    for kernel_set in _kernels.supported_sets():
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        program = attention_program(name, recipe, 1)
        with program.profiling(96) as regions:
            assert decode(program) == expected
        # It was cut: the last step weighed rows in tasks of their own.
        assert len(regions[-2].tasks) >= 8 * HEADS


@pytest.mark.parametrize("recipe", ["f16", "int8", "integer"])
def test_attention_in_parts_reports_a_fault(recipe):
    whole, cut = (decode(attention_program("plain", recipe, threads, CONTEXT + 3)) for threads in (1, 9))
    assert [faults for faults, _ in cut] == [[], [], [1], [], []]
    for (_, expected), (_, found) in zip(whole, cut, strict=True):
        np.testing.assert_array_equal(np.frombuffer(found, np.float32), np.frombuffer(expected, np.float32))


def random_request(draw, rows, tokens):
    generator = np.random.default_rng(draw.getrandbits(32))
    ids = generator.choice(tokens, 50, replace=False).astype(np.int32)
    choices = {
        "temperature": [0.3, 1.0, 5.0],
        "top_k": [1, 40, 20_000],
        "top_p": [0.0, 0.5, 0.99],
        "min_p": [0.001, 0.3],
        "top_logprobs": [0, 5],
        "processed_logprobs": [True],
        "repeated": [ids],
        "allowed": [np.packbits(generator.random(tokens) < share) for share in (0, 1e-4, 0.5)],
    }
    settings = {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.5}
    if draw.random() < 0.3:
        settings |= {"biased": ids, "biases": generator.normal(0, 9, 50).astype(np.float32)}
    return SampleRequest(draw.randrange(rows), seed=draw.getrandbits(64), repetition_penalty=1.3, **settings)


def test_threads_share_a_row_of_logits():
    tokens = 50_001
    logits = 3 * normal(4, tokens)
    logits[1] = logits[1].round()  # Ties, across pieces.
    logits[2] = 0
    logits[3, 40_000] = np.nan
    alone, shared = (run_rows(logits, lambda ops, x, _: x, backend=CpuBackend(count)) for count in (1, 3))
    draw = random.Random(0)
    requests = [random_request(draw, len(logits), tokens) for _ in range(300)]
    expected = alone.sample(requests)
    assert {NOT_FINITE, ALL_MASKED} < {token for token, *_ in expected}
    assert [shared.sample([request])[0] for request in requests] == expected

    few = [index for index, request in enumerate(requests) if request.top_logprobs < 0][:3]
    with alone.profiling(32) as regions:
        assert alone.sample([requests[index] for index in few]) == [expected[index] for index in few]
    assert {len(region.tasks) for region in regions} == {12}


def test_threads_share_a_wide_row_of_elementwise_work():
    rows = normal(2, 20_001)
    program = run_rows(rows, lambda ops, x, _: ops.scale(ops.soft_cap(x, 2.0), 0.5, x), backend=CpuBackend(3))
    halves = [
        run_rows(part, lambda ops, x, _: ops.scale(ops.soft_cap(x, 2.0), 0.5, x)).logits()
        for part in np.array_split(rows, 3, axis=1)
    ]
    assert program.logits().tobytes() == np.hstack(halves).tobytes()


@pytest.mark.parametrize("quantization", ["none", "int8", "int4", "Q8_0"])
def test_threads_share_the_packing_of_a_wide_row(quantization):
    width = 2 * 2048 + 96
    weights = normal(70, width)
    if quantization == "Q8_0":
        weights = gguf.quantize(weights, gguf.GGMLQuantizationType.Q8_0).view([("Q8_0", "V34")])
        quantization = "none"

    def multiply(ops, x, backend):
        return ops.linear(x, backend.pack([weights], quantization))

    one, many = (run_rows(normal(2, width), multiply, backend=CpuBackend(count)) for count in (1, 3))
    assert many.logits().tobytes() == one.logits().tobytes()


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text"])
def test_a_model_divided_for_many_threads(family, tmp_path):
    model = write_family(tmp_path, family, max_position_embeddings=512)
    prompt = [3 + index % 50 for index in range(300)]
    params = SamplingParams(seed=1, max_tokens=4, logprobs=2, prompt_logprobs=0, ignore_eos=True)
    one, many = (LLM(model, quantization="int8", threads=count).generate(prompt, params) for count in (1, 24))
    assert many == one


def test_independent_layers_share_their_loops():
    backend = CpuBackend(2)
    rows = normal(40, 64)
    table = backend.pack([rows], "none")
    first, second, third = (
        backend.pack([normal(outputs, 64)], kind)
        for outputs, kind in ((64, "int8"), (130, "none"), (70, "int4"))
    )

    def forward(ops):
        x = ops.embed(table)
        deeper = ops.linear(ops.scale(ops.linear(x, first), 2.0), third)
        return ops.join_columns(deeper, ops.linear(x, second))

    stages = plan_stages(record(forward, []))
    assert [[node.width for node in stage] for stage in stages] == [[64], [64, 130], [64], [70], [200]]
    program = backend.compile(forward, [], [])
    program.step([Span(list(range(40)), 0, 40, [])])
    alone = run_rows(rows, lambda ops, x, _: ops.linear(x, second)).logits()
    deeper = run_rows(
        rows, lambda ops, x, _: ops.linear(ops.scale(ops.linear(x, first), 2.0), third)
    ).logits()
    assert program.logits().tobytes() == np.hstack([deeper, alone]).tobytes()
