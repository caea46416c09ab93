"""The operations of encoders against NumPy in float64."""

import numpy as np
import pytest
import scipy.special

from elinvar.backend.base import Span
from elinvar.backend.cpu import CpuBackend
from elinvar.backend.ops.encoder import EncoderAttention

LENGTHS = [1, 47, 2, 49, 300, 128, 16]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run_texts(texts, operation, threads=2, **span_fields):
    """Feeds each text's rows in from an embedding table."""
    backend = CpuBackend(threads)
    table = backend.pack([np.concatenate(texts)], "none")
    program = backend.compile(lambda ops: operation(ops, ops.embed(table), backend), [], [])
    ends = np.cumsum([len(text) for text in texts])
    tokens = [list(range(end - len(text), end)) for text, end in zip(texts, ends, strict=True)]
    program.step([Span(each, 0, 1, [], **span_fields) for each in tokens])
    return program.logits()


def attention_of(qkv, layer, frequencies):
    length = len(qkv)
    heads = qkv.astype(np.float64).reshape(length, -1, layer.head_dim).transpose(1, 0, 2)
    queries, keys, values = np.split(heads, [layer.heads, layer.heads + layer.kv_heads])

    def prepared(x, weight):
        if weight is not None:
            x = x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.epsilon) * weight
        if frequencies is None:
            return x
        angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
        a, b, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)

    repeats = layer.heads // layer.kv_heads
    keys = prepared(keys, layer.key_weight).repeat(repeats, 0)
    scores = layer.scale * prepared(queries, layer.query_weight) @ keys.transpose(0, 2, 1)
    after = np.arange(length) - np.arange(length)[:, None]
    if layer.relative_bias is not None:
        bias = layer.relative_bias.reshape(layer.heads, -1)
        reach = bias.shape[1] // 2
        scores += bias[:, after.clip(-reach, reach) + reach]
    if layer.reach is not None:
        scores[:, abs(after) > layer.reach] = -np.inf
    mixed = scipy.special.softmax(scores, -1) @ values.repeat(repeats, 0)
    rows = mixed.transpose(1, 0, 2).reshape(length, -1)
    return rows[:1] if layer.first_only else rows


LAYERS = {
    "bert": (EncoderAttention(3, 3, 32, 0.4), None),
    "first": (EncoderAttention(3, 3, 32, 0.4, first_only=True), None),
    "bias": (EncoderAttention(2, 2, 7, 0.4, relative_bias=normal(2 * 41)), None),
    "window": (EncoderAttention(2, 2, 26, 0.3, reach=64), abs(normal(13))),
    "own token": (EncoderAttention(2, 1, 8, 0.3, reach=0), None),
    "normed": (
        EncoderAttention(4, 2, 40, 0.2, 130, normal(40), normal(40, seed=1), 1e-6),
        abs(normal(5)),
    ),
}


@pytest.mark.parametrize(("layer", "frequencies"), LAYERS.values(), ids=LAYERS)
def test_attention_sees_its_own_text_and_no_other(layer, frequencies):
    texts = [normal(length, (layer.heads + 2 * layer.kv_heads) * layer.head_dim) for length in LENGTHS]

    def attend(ops, x, backend):
        angles = None if frequencies is None else ops.rotary_angles(frequencies, 1.0)
        return ops.encoder_attention(x, angles, layer)

    together = run_texts(texts, attend)
    expected = np.concatenate([attention_of(text, layer, frequencies) for text in texts])
    np.testing.assert_allclose(together, expected, atol=2e-5, rtol=0)
    alone = np.concatenate([run_texts([text], attend, threads=1) for text in texts])
    assert together.tobytes() == alone.tobytes()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_shows_in_its_own_text_only(fault):
    layer = EncoderAttention(2, 2, 6, 0.4)
    texts = [normal(length, 36) for length in (5, 3, 60)]

    def attend(ops, x, backend):
        return ops.pool(ops.encoder_attention(x, None, layer), "max")

    clean = run_texts(texts, attend)
    texts[1][2, 30] = fault
    found = run_texts(texts, attend)
    assert not np.isfinite(found[1]).all()
    assert found[::2].tobytes() == clean[::2].tobytes()


@pytest.mark.parametrize(
    ("mode", "pooled"),
    [
        ("first", lambda x: x[0]),
        ("last", lambda x: x[-1]),
        ("max", lambda x: x[2:].max(0)),
        ("mean", lambda x: x[2:].mean(0)),
        ("mean_sqrt_len", lambda x: x[2:].sum(0) / np.sqrt(len(x) - 2)),
        ("weighted_mean", lambda x: np.average(x[2:], 0, np.arange(3, len(x) + 1))),
    ],
)
def test_pooling_leaves_out_the_prompt(mode, pooled):
    texts = [normal(length, 70) for length in (3, 90, 17)]
    found = run_texts(texts, lambda ops, x, backend: ops.pool(x, mode), unpooled=2)
    np.testing.assert_allclose(found, [pooled(text.astype(np.float64)) for text in texts], atol=2e-6, rtol=0)


@pytest.mark.parametrize(("pair_start", "types"), [(0, [0, 0, 0, 0]), (3, [0, 0, 0, 1])])
def test_a_pair_has_two_token_types(pair_start, types):
    x, table = normal(4, 70), normal(2, 70)
    found = run_texts([x], lambda ops, x, _: ops.add_token_types(x, table.ravel()), pair_start=pair_start)
    assert found.tobytes() == (x + table[types]).tobytes()


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gelu_erf", lambda x: x * scipy.special.ndtr(x)),
        ("tanh", np.tanh),
        ("relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations(activation, exact):
    x = np.concatenate([np.linspace(-12, 12, 9601), [-1e30, -1e4, 1e4, 1e30, np.inf]]).astype(np.float32)
    found = run_texts(
        [np.ones((1, 1), np.float32)],
        lambda ops, one, backend: ops.linear(one, backend.pack([x[:, None]], "none"), activation=activation),
    )[0]
    np.testing.assert_allclose(found[:-1], exact(x[:-1].astype(np.float64)), atol=1e-6, rtol=2**-23)
    assert np.isnan(found[-1])


@pytest.mark.parametrize(
    "span",
    [Span([0], 1, 1, []), Span([0], 0, 0, []), Span([0, 0], 0, 2, []), Span([0], 0, 1, [], unpooled=1)],
)
def test_a_part_of_a_text_is_refused(span):
    backend = CpuBackend(1)
    table = backend.pack([normal(1, 4)], "none")
    program = backend.compile(lambda ops: ops.pool(ops.embed(table), "mean"), [], [])
    with pytest.raises(ValueError, match="text"):
        program.step([span])
