"""The recurrent operations against NumPy in float64, and their state under any cut into spans."""

import random

import numpy as np
import pytest
from scipy.special import expit

from elinvar.backend.base import CacheSlot, Span, StateShape
from elinvar.backend.cpu import CpuBackend, _kernels

TOKENS = 75
HEADS, KEY_HEADS, KEY_DIM, VALUE_DIM = 6, 2, 19, 43
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
WIDE = 530  # More channels than one task takes.
MAX_DRAFTS = 18
SLOT = CacheSlot(group=0, layer=1)
LIMITS = (0.3, 1.2)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


ROWS = normal(TOKENS, 3 * WIDE)
RATES, STEP_BIAS, SKIP = -np.exp(normal(HEADS) - 1), normal(HEADS, seed=1), normal(HEADS, seed=2)


def silu(x):
    return x * expit(x)


def convolved(x, taps):
    padded = np.concatenate([np.zeros((taps - 1, WIDE)), x])
    return sum(padded[tap : tap + len(x)] * normal(WIDE, taps)[:, tap] for tap in range(taps))


def by_head(x, size):
    heads = x.reshape(len(x), -1, size)
    return np.repeat(heads, HEADS // heads.shape[1], axis=1)


def delta_rule(x):
    edge = KEY_HEADS * KEY_DIM
    queries, keys = by_head(x[:, :edge], KEY_DIM), by_head(x[:, edge : 2 * edge], KEY_DIM)
    queries, keys = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (queries, keys))
    values = by_head(x[:, 2 * edge : CHANNELS], VALUE_DIM)
    decays = np.exp(RATES * np.logaddexp(0, x[:, HEADS : 2 * HEADS] + STEP_BIAS))
    state = np.zeros((HEADS, KEY_DIM, VALUE_DIM))
    for query, key, value, decay, beta in zip(
        queries, keys, values, decays, expit(x[:, :HEADS]), strict=True
    ):
        state *= decay[:, None, None]
        change = beta[:, None] * (value - np.einsum("hkv,hk->hv", state, key))
        state += key[:, :, None] * change[:, None]
        yield np.einsum("hkv,hk->hv", state, query).ravel() / np.sqrt(KEY_DIM)


def selective_scan(x):
    values = by_head(x[:, : HEADS * VALUE_DIM], VALUE_DIM)
    keys, queries = (by_head(each, KEY_DIM) for each in np.hsplit(x[:, HEADS * VALUE_DIM : CHANNELS], 2))
    steps = np.logaddexp(0, x[:, 5 : 5 + HEADS] + STEP_BIAS).clip(*LIMITS)
    state = np.zeros((HEADS, KEY_DIM, VALUE_DIM))
    for query, key, value, step in zip(queries, keys, values, steps, strict=True):
        state *= np.exp(RATES * step)[:, None, None]
        state += key[:, :, None] * (step[:, None] * value)[:, None]
        yield (np.einsum("hkv,hk->hv", state, query) + SKIP[:, None] * value).ravel()


# By name: the taps, the operation and its reference.
KINDS = {
    "silu_conv": (
        4,
        lambda ops, x: ops.causal_conv(x, SLOT, normal(WIDE, 4), normal(WIDE), "silu"),
        lambda x: silu(convolved(x[:, :WIDE], 4) + normal(WIDE)),
    ),
    "gated_conv": (
        7,
        lambda ops, x: ops.causal_conv(x, SLOT, normal(WIDE, 7), None, "gated"),
        lambda x: x[:, WIDE : 2 * WIDE] * convolved(x[:, :WIDE] * x[:, 2 * WIDE :], 7),
    ),
    "delta_rule": (
        2,
        lambda ops, x: ops.delta_rule(ops.columns(x, 0, CHANNELS), x, SLOT, KEY_HEADS, RATES, STEP_BIAS),
        delta_rule,
    ),
    "selective_scan": (
        2,
        lambda ops, x: ops.selective_scan(
            ops.columns(x, 0, CHANNELS), x, SLOT, KEY_HEADS, RATES, STEP_BIAS, SKIP, LIMITS, step_start=5
        ),
        selective_scan,
    ),
}


def compiled(operation, taps=2, max_drafts=MAX_DRAFTS, rows=ROWS, threads=2):
    backend = CpuBackend(threads)
    table = backend.pack([rows], "none")
    shape = StateShape(2, WIDE, taps, HEADS, KEY_DIM, VALUE_DIM, max_drafts)
    program = backend.compile(lambda ops: operation(ops, ops.embed(table)), [shape], [6])
    program.pools[0][:] = 0xFF
    return program


def of_kind(kind, **options):
    taps, operation, _ = KINDS[kind]
    return compiled(operation, taps, **options)


def in_one_span(program):
    faults, _ = program.step([Span(list(range(TOKENS)), 0, TOKENS, [[0, 0]])])
    assert not faults
    return program.logits()


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_its_definition(kind):
    expected = np.array(list(KINDS[kind][2](ROWS.astype(np.float64))))
    np.testing.assert_allclose(in_one_span(of_kind(kind)), expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("kernel_set", _kernels.supported_sets())
@pytest.mark.parametrize(("max_drafts", "threads"), [(0, 2), (2, 2), (MAX_DRAFTS, 2), (0, 9), (2, 9)])
@pytest.mark.parametrize("kind", KINDS)
def test_no_cut_snapshot_neighbour_or_rejected_draft_changes_a_bit(kind, max_drafts, threads, kernel_set, monkeypatch):
    """Nine threads share heads, and runs of channels."""
    expected = in_one_span(of_kind(kind))
    monkeypatch.setenv("ELINVAR_ISA", kernel_set)
    program = of_kind(kind, max_drafts=max_drafts, threads=threads)
    draw = random.Random(max_drafts)
    for _ in range(8):
        position, block = 0, 0
        while position < TOKENS:
            sure = draw.randint(position + 1, min(TOKENS, position + draw.choice([1, 3, 40])))
            drafts = draw.randint(0, min(max_drafts, TOKENS - sure))
            end = sure + draw.randint(0, drafts)
            wrong = [draw.randrange(TOKENS) for _ in range(sure + drafts - end)]
            checkpoints = sorted({draw.randint(position + 1, sure) for _ in range(draw.randint(0, 2))})
            spare, *snapshots = draw.sample(sorted({0, 1, 2, 3} - {block}), 1 + len(checkpoints))
            target = draw.choice([block, spare])
            tokens = [*range(position, end), *wrong]
            own = Span(
                tokens, position, len(tokens), [[block, *snapshots, target]], tuple(checkpoints), drafts
            )
            program.step([Span([7, 8], 0, 2, [[5, 5]]), own])
            assert program.logits()[2 : 2 + end - position].tobytes() == expected[position:end].tobytes()
            position, block = draw.choice([(end, target), *zip(checkpoints, snapshots, strict=True)])


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_is_not_finite_is_reported_and_spoils_no_later_sequence(kind):
    rows = ROWS.copy()
    rows[3, :CHANNELS] = np.inf
    program = of_kind(kind, rows=rows)
    faults, _ = program.step([Span([0, 1], 0, 2, [[1, 1]]), Span([2, 3], 0, 2, [[0, 0]])])
    assert faults == [3]
    clean = program.logits()[:2]
    program.step([Span([0, 1], 0, 2, [[0, 0]])])
    assert program.logits().tobytes() == clean.tobytes()


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (Span([1], 5, 1, [[0, 0]]), "does not have the state at its position"),
        (Span([1], 1, 1, [[0, 0]]), "does not have the state at its position"),
        (Span([1], 0, 1, [[0, 6]]), "outside the cache"),
        (Span([1], 0, 1, [[0, 0]], (1,)), "one for each checkpoint"),
        (Span([1, 2], 0, 1, [[0, 1, 0]], (2,), 1), "cover no draft"),
        (Span([1], 0, 1, [[0, 0]], (), 1), "not a draft"),
        (Span([1] * 5, 0, 1, [[0, 0]], (), 3), "more drafts than"),
    ],
)
def test_a_span_that_its_state_cannot_serve_is_refused(span, message):
    program = of_kind("delta_rule", max_drafts=2)
    program.step([Span([1, 2, 3, 4], 0, 1, [[0, 0]], (), 2)])
    with pytest.raises(ValueError, match=message):
        program.step([span])


@pytest.mark.parametrize("gate_first", [False, True])
def test_the_gated_norm_is_its_definition(gate_first):
    width, size, start = 192, 24, 201
    program = compiled(
        lambda ops, x: ops.gated_norm(
            ops.columns(x, 0, width), x, start, normal(width), size, 1e-5, gate_first
        )
    )
    wide = ROWS.astype(np.float64)
    gate = silu(wide[:, start : start + width])
    groups = (wide[:, :width] * (gate if gate_first else 1)).reshape(TOKENS, -1, size)
    normed = (groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 1e-5)).reshape(TOKENS, width)
    expected = normed * normal(width) * (1 if gate_first else gate)
    np.testing.assert_allclose(in_one_span(program), expected, rtol=2e-6)
