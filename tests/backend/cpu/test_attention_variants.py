"""Gates, sinks, shared and latent caches: against NumPy, and bit for bit in any cut on every kernel set."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import expit, softmax

from elinvar.backend.base import Attention, CacheShape, Span
from elinvar.backend.cpu import CpuBackend, _kernels

TOKENS, HEADS, KV_HEADS, DIM, ROTATED, LATENT = 75, 6, 2, 22, 6, 38
SCALE, EPSILON = 0.25, 1e-5
FREQUENCIES = np.array([1.0, 0.3, 0.02], np.float32)
TABLE = [2, 0, 1]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


Q, GATES, SINKS, WEIGHT = (
    normal(TOKENS, HEADS, DIM),
    normal(TOKENS, HEADS, DIM, seed=1),
    3 * normal(HEADS),
    normal(DIM),
)
K, V = normal(2, TOKENS, KV_HEADS, DIM)
ABSORBING, COMPRESSED, LATENT_WEIGHT = (
    normal(HEADS, LATENT, DIM - ROTATED) / 4,
    normal(TOKENS, 5 + LATENT + ROTATED),
    1 + normal(LATENT) / 5,
)


def normed(x):
    return x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + EPSILON)


def rotated(x):
    angles = np.arange(TOKENS)[:, None, None] * FREQUENCIES.astype(np.float64)
    a, b, rest = np.split(x, [ROTATED // 2, ROTATED], axis=-1)
    return np.concatenate(
        [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles), rest], -1
    )


def attended(queries=Q, keys=K, values=V, sinks=None, window=TOKENS):
    keys, values = (np.repeat(part, HEADS // part.shape[1], axis=1) for part in (rotated(keys), values))
    hidden = np.full((TOKENS, TOKENS), -np.inf)
    scores = (
        np.einsum("qhd,khd->hqk", rotated(queries), keys) * SCALE
        + np.triu(hidden, 1)
        + np.tril(hidden, -window)
    )
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (HEADS, TOKENS, 1))], -1)
    return np.einsum("hqk,khd->qhd", softmax(scores, axis=-1)[..., :TOKENS], values)


def attend(ops, x, outputs_only, **changes):
    layer = Attention(0, 0, HEADS, SCALE, epsilon=EPSILON, outputs_only=outputs_only, **changes)
    return ops.attention(x, ops.rotary_angles(FREQUENCIES, 1.0), layer)


class Case(NamedTuple):
    parts: list
    forward: object
    expected: np.ndarray
    shape: tuple = (KV_HEADS, DIM)


def plain(parts, expected, /, **changes):
    return Case(parts, lambda ops, x, cpu, outputs_only: attend(ops, x, outputs_only, **changes), expected)


def shared(ops, x, cpu, outputs_only):
    attend(ops, ops.columns(x, HEADS * DIM, x.width), outputs_only)
    queries = ops.columns(x, 0, HEADS * DIM)
    return attend(ops, ops.output_rows(queries) if outputs_only else queries, outputs_only, parts="q")


def latent(interleaved):
    def forward(ops, x, cpu, outputs_only):
        queries = ops.columns(x, 0, HEADS * DIM)
        matrices = [cpu.pack([matrix], "none") for matrix in ABSORBING]
        heads = ops.split_heads(queries, HEADS, DIM - ROTATED)
        absorbed = ops.expert_linear(heads, ops.head_routes(HEADS, False), matrices)
        qk = ops.latent_qk(queries, absorbed, x, ROTATED, interleaved, LATENT_WEIGHT, EPSILON)
        return ops.join_heads(ops.split_heads(attend(ops, qk, outputs_only, parts="qk"), HEADS, LATENT))

    order = np.array([0, 2, 4, 1, 3, 5] if interleaved else range(ROTATED)) - ROTATED
    latents = normed(COMPRESSED[:, None, 5:-ROTATED]) * LATENT_WEIGHT
    queries = np.concatenate([Q[..., order], np.einsum("hld,thd->thl", ABSORBING, Q[..., :-ROTATED])], -1)
    keys = np.concatenate([COMPRESSED[:, None, order], latents], -1)
    return Case([Q, COMPRESSED], forward, attended(queries, keys, latents), (1, ROTATED + LATENT, LATENT))


def layer_input(ops, x, cpu, outputs_only):
    gates, projected = ops.columns(x, 0, DIM), ops.columns(x, 0, HEADS * DIM)
    embedded = ops.scale(ops.columns(x, HEADS * DIM, x.width), 0.3, projected)
    return ops.layer_input(
        ops.output_rows(gates) if outputs_only else gates, projected, embedded, 5 * DIM, WEIGHT, EPSILON
    )


GROWTH = 1 + 0.3 * np.log(1 + np.arange(TOKENS) // 9)
CASES = {
    "sinks": plain([Q, K, V], attended(sinks=SINKS, window=5), sinks=SINKS, window=5),
    "interleaved gates": plain(
        [np.stack([Q, GATES], 2), K, V], attended() * expit(GATES), gate="interleaved"
    ),
    "gates": plain([Q, K, V, GATES], attended() * expit(GATES), gate="elements"),
    "head gates": plain([Q, K, V, GATES[..., 0]], attended() * expit(GATES[..., :1]), gate="heads"),
    "position scale": plain(
        [Q, K, V], attended(Q * GROWTH[:, None, None]), position_beta=0.3, position_period=9
    ),
    "keys as values": plain([Q, K], attended(values=normed(K) * WEIGHT), parts="qk", value_weight=WEIGHT),
    "shared": Case([GATES, Q, K, V], shared, attended(GATES)),
    "latent": latent(interleaved=False),
    "interleaved latent": latent(interleaved=True),
    "layer input": Case(
        [Q, GATES], layer_input, Q[:, 0] * (normed(Q[:, 5]) * WEIGHT + 0.3 * GATES[:, 5] + Q[:, 5])
    ),
}


def compiled(case, kv_dtype, outputs_only=False, threads=1):
    """Token `i` has row `i` of the case's parts. The pool starts full of NaN."""
    cpu = CpuBackend(threads)
    table = cpu.pack([np.hstack([part.reshape(TOKENS, -1) for part in case.parts])], "none")
    program = cpu.compile(
        lambda ops: case.forward(ops, ops.embed(table), cpu, outputs_only),
        [CacheShape(kv_dtype, 1, *case.shape)],
        [6],
    )
    program.pools[0][:] = 0xFF
    return program


def span(start, stop, outputs, table=TABLE):
    return Span(list(range(start, stop)), start, outputs, [table])


def in_one_span(case, kv_dtype):
    program = compiled(case, kv_dtype)
    assert program.step([span(0, TOKENS, TOKENS)])[0] == []
    return program.logits()


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("f16", 3e-3), ("int8", 6e-2)])
@pytest.mark.parametrize("name", CASES)
def test_it_is_its_definition(name, kv_dtype, tolerance):
    expected = CASES[name].expected.reshape(TOKENS, -1)
    np.testing.assert_allclose(in_one_span(CASES[name], kv_dtype), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
@pytest.mark.parametrize("name", CASES)
def test_no_cut_neighbour_skipped_row_or_kernel_set_changes_a_bit(name, kv_dtype, monkeypatch):
    expected = in_one_span(CASES[name], kv_dtype)
    for kernel_set in _kernels.supported_sets():
        monkeypatch.setenv("ELINVAR_ISA", kernel_set)
        program = compiled(CASES[name], kv_dtype, outputs_only=True, threads=3)
        for start, stop, outputs in [(0, 3, 0), (3, 4, 1), (4, 70, 9), (70, 71, 0), (71, 75, 4)]:
            neighbours = [span(0, 35, 2, [3, 4])] if start % 2 == 0 else []
            program.step([*neighbours, span(start, stop, outputs)])
            rows = [*([33, 34] if neighbours else []), *range(stop - outputs, stop)]
            assert program.logits().tobytes() == expected[rows].tobytes()


@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
@pytest.mark.parametrize("column", [5, -1])
def test_a_latent_that_cannot_be_stored_spoils_only_later_tokens(kv_dtype, column):
    compressed = COMPRESSED.copy()
    compressed[40, column] = np.inf
    program = compiled(CASES["latent"]._replace(parts=[Q, compressed]), kv_dtype)
    assert program.step([span(0, TOKENS, TOKENS)])[0] == [40]
    assert np.isfinite(program.logits()).all(1).tolist() == [True] * 40 + [False] * 35


def test_a_latent_is_stored_once():
    assert CpuBackend(1).block_bytes(CacheShape("f16", 47, 1, 576, 512)) == 47 * 32 * 576 * 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": "heads"}, "do not fit the attention heads"),
        ({"gate": "rows"}, "no such gate"),
        ({"parts": "kv"}, "qkv, qk or q"),
        ({"sinks": WEIGHT}, "wrong size of sinks"),
        ({"position_beta": 1.0, "position_period": 0}, "period"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        compiled(plain([Q, K, V], None, **changes), "f16")
