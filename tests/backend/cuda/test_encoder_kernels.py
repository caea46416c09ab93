"""The GPU's operations over whole texts, against the CPU's."""

import numpy as np
import pytest
import torch

from elinvar.backend.base import Span
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.devices import open_backend
from elinvar.backend.ops.encoder import EncoderAttention
from tests.backend.cpu.test_encoder_ops import normal
from tests.backend.cuda.test_kernels import FORMATS, pack

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
LENGTHS = [1, 47, 2, 64, 1500, 128, 65, *range(3, 200, 7)] if HAS_GPU else [3, 1, 66]

LAYERS = {
    "first": (EncoderAttention(3, 3, 32, 0.2, first_only=True), None),
    "bias": (EncoderAttention(2, 2, 7, 0.4, relative_bias=normal(2 * 41)), None),
    "own token": (EncoderAttention(2, 1, 8, 0.3, reach=0), None),
    "normed": (EncoderAttention(4, 2, 26, 0.2, 3, normal(26), normal(26, seed=1), 1e-6), abs(normal(5))),
}
if HAS_GPU:
    LAYERS |= {
        "MiniLM": (EncoderAttention(12, 12, 32, 32**-0.5), None),
        "MPNet": (EncoderAttention(12, 12, 64, 0.125, relative_bias=normal(12 * 257)), None),
        "ModernBERT": (EncoderAttention(12, 12, 64, 0.125, reach=64), abs(normal(32))),
        "128": (EncoderAttention(4, 4, 128, 128**-0.5), abs(normal(64))),
        "EmbeddingGemma": (
            EncoderAttention(3, 1, 256, 0.0625, 256, normal(256), normal(256, seed=1), 1e-6),
            abs(normal(128)),
        ),
    }


@pytest.fixture(scope="module")
def cuda():
    return open_backend("cuda", 1)


class Texts:
    """A program that takes each text's rows from an embedding table."""

    def __init__(self, backend, texts, operation):
        table = backend.pack([np.concatenate(texts)], "none")
        self.program = backend.compile(lambda ops: operation(ops, ops.embed(table)), [], [])
        ends = np.cumsum([len(text) for text in texts])
        self.spans = [
            Span(list(range(end - len(text), end)), 0, 1, []) for text, end in zip(texts, ends, strict=True)
        ]

    def run(self, spans):
        self.program.step(spans)
        return self.program.logits()


def assert_like_the_cpu_and_alone(cuda, texts, operation, tolerance, **span_fields):
    """Each of `span_fields` is a function of a text's length."""
    on_gpu = Texts(cuda, texts, operation)
    spans = [
        span._replace(**{name: field(len(span.tokens)) for name, field in span_fields.items()})
        for span in on_gpu.spans
    ]
    found = on_gpu.run(spans)
    expected = Texts(CpuBackend(1), texts, operation).run(spans)
    assert found.shape == expected.shape
    assert (np.linalg.norm(found - expected, axis=1) <= tolerance * np.linalg.norm(expected, axis=1)).all()
    assert found.tobytes() == np.concatenate([on_gpu.run([span]) for span in spans]).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "frequencies"), LAYERS.values(), ids=LAYERS)
def test_attention(cuda, layer, frequencies):
    texts = [normal(length, (layer.heads + 2 * layer.kv_heads) * layer.head_dim) for length in LENGTHS]

    def attend(ops, x):
        angles = None if frequencies is None else ops.rotary_angles(frequencies, 1.0)
        return ops.encoder_attention(x, angles, layer)

    # A few roundings to float16.
    assert_like_the_cpu_and_alone(cuda, texts, attend, 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["first", "last", "max", "mean", "mean_sqrt_len", "weighted_mean"])
def test_pooling(cuda, mode):
    texts = [normal(length, 40) for length in LENGTHS]
    assert_like_the_cpu_and_alone(
        cuda, texts, lambda ops, x: ops.pool(x, mode), 1e-5, unpooled=lambda length: length % 4 // 2
    )


@pytest.mark.slow
def test_token_types(cuda):
    texts = [normal(length, 40) for length in LENGTHS]
    assert_like_the_cpu_and_alone(
        cuda,
        texts,
        lambda ops, x: ops.add_token_types(x, normal(80)),
        0,
        pair_start=lambda length: length % 4,
    )


@pytest.mark.parametrize("first_only", [None, True])
def test_padding_changes_no_bit(cuda, monkeypatch, first_only):
    def forward(ops, x):
        x = ops.add_token_types(x, normal(24))
        x = ops.encoder_attention(x, None, EncoderAttention(1, 1, 8, 0.3, first_only=first_only))
        return x if first_only else ops.pool(x, "mean")

    texts = Texts(cuda, [normal(length, 24) for length in (2, 1)], forward)
    plain = texts.run(texts.spans)
    monkeypatch.setattr(texts.program, "_shape_without_graph", lambda needed: type(needed)(8, 3, 5))
    assert texts.run(texts.spans).tobytes() == plain.tobytes()


@pytest.mark.filterwarnings("ignore:All-NaN")  # The interpreter's maximum.
@pytest.mark.parametrize(("column", "fault"), [(0, np.inf), (6, 1e5), (6, -1e5), (12, np.nan)])
def test_a_fault_shows_in_its_own_text_only(cuda, column, fault):
    """In a query, in a key that float16 cannot hold, and in a value."""
    texts = [abs(normal(length, 18)) for length in (5, 3, 6)]

    def run():
        layer = EncoderAttention(1, 1, 6, 0.4)
        program = Texts(cuda, texts, lambda ops, x: ops.pool(ops.encoder_attention(x, None, layer), "max"))
        return program.run(program.spans)

    clean = run()
    texts[1][2, column] = fault
    found = run()
    assert np.isnan(found[1]).any()
    assert found[::2].tobytes() == clean[::2].tobytes()


@pytest.mark.parametrize("format", ["f16", "bf16"])
def test_attention_rounds_its_result_for_the_product_that_reads_it(cuda, format):
    def operation(backend):
        matrix = pack(backend, format, normal(8, 64))
        return lambda ops, x: ops.linear(
            ops.encoder_attention(x, None, EncoderAttention(2, 1, 32, 0.2)), matrix
        )

    found, expected = (
        Texts(backend, [normal(3, 128)], operation(backend)) for backend in (cuda, CpuBackend(1))
    )
    error = found.run(found.spans) - expected.run(expected.spans)
    assert np.linalg.norm(error) <= 3 * FORMATS[format] * np.linalg.norm(expected.run(expected.spans))
