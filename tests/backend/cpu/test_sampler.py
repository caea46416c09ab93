"""Seeded chi-square tests: each filter draws from the right distribution, independently."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

from elinvar.backend.base import ALL_MASKED, NOT_FINITE, SampleRequest
from elinvar.sampling.seeds import derived_seed
from tests.support.programs import with_logits

DRAWS = 40_000
SIGNIFICANCE = 1e-3
LOGITS = np.random.default_rng(0).normal(0, 1.2, 50).astype(np.float32)


def sample(logits, draws):
    return np.array([token for token, *_ in with_logits(logits).sample(draws)])


def expected_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    p = scipy.special.softmax(logits.astype(np.float64) / temperature)

    def keep_leading(order, count):
        p[order[count:]] = 0
        p[:] /= p.sum()

    likeliest = np.argsort(-p, kind="stable")
    keep_leading(likeliest, top_k or len(p))
    keep_leading(likeliest, np.searchsorted(p[likeliest].cumsum(), top_p) + 1)
    keep_leading(likeliest, (p >= min_p * p.max()).sum())
    with np.errstate(divide="ignore"):
        typical = np.argsort(abs(-np.log(p) - scipy.stats.entropy(p)), kind="stable")
    keep_leading(typical, np.searchsorted(p[typical].cumsum(), typical_p) + 1)
    return p


FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 1.0, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 1.0, "typical_p": 0.6},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.15, "typical_p": 0.9},
]


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_each_filter_draws_from_its_distribution(settings):
    expected = expected_distribution(LOGITS, **settings)
    counts = np.bincount(
        sample(LOGITS, [SampleRequest(0, seed=seed, **settings) for seed in range(DRAWS)]), minlength=50
    )
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], DRAWS * expected[expected > 0]).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_processed_log_probabilities_are_those_of_the_filtered_distribution(settings):
    logits = np.random.default_rng(1).normal(0, 3, 5000).astype(np.float32)
    expected = expected_distribution(logits, **settings)
    ((_, _, top, _),) = with_logits(logits).sample(
        [SampleRequest(0, top_logprobs=5000, processed_logprobs=True, **settings)]
    )
    assert set(dict(top)) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(list(dict(top).values()), np.log(expected[list(dict(top))]), atol=2e-5)


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = np.zeros(20_000, np.float32)
    logits[0] = 13
    rare = (sample(logits, [SampleRequest(0, temperature=1, seed=seed) for seed in range(8000)]) != 0).sum()
    assert scipy.stats.binomtest(rare, 8000, 1 - expected_distribution(logits)[0]).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "neighbours",
    [
        lambda i: ((2 * i, 5), (2 * i + 1, 5)),
        lambda i: ((7, 2 * i), (7, 2 * i + 1)),
        lambda i: ((2 * i, 6), (2 * i + 1, 5)),
        lambda i: ((i, 5), (i + 2**32, 5)),
        lambda i: ((derived_seed(i, 0), 5), (derived_seed(i, 1), 5)),
        lambda i: ((derived_seed(2 * i, 2), 5), (derived_seed(2 * i + 1, 1), 5)),
    ],
    ids=["seeds", "positions", "seed traded for position", "high bits", "samples", "samples of next seed"],
)
def test_neighbours_are_independent(neighbours):
    draws = [
        SampleRequest(0, temperature=1, seed=seed, position=at)
        for i in range(DRAWS // 2)
        for seed, at in neighbours(i)
    ]
    pairs = sample(np.zeros(8, np.float32), draws).reshape(-1, 2)
    assert (
        scipy.stats.chisquare(np.bincount(pairs[:, 0] * 8 + pairs[:, 1], minlength=64)).pvalue > SIGNIFICANCE
    )


def test_ties_go_to_the_lower_id():
    draws = [SampleRequest(0, temperature=1, top_k=3, seed=seed) for seed in range(200)]
    assert set(sample(np.zeros(500, np.float32), draws)) == {0, 1, 2}


def test_penalty_then_bias():
    draw = SampleRequest(0, temperature=1, top_logprobs=3, processed_logprobs=True, repetition_penalty=2)
    draw = draw._replace(
        repeated=np.array([0, 1], np.int32), biased=np.array([0], np.int32), biases=np.ones(1, np.float32)
    )
    ((_, _, top, _),) = with_logits([4.0, -1.0, 0.0]).sample([draw])
    np.testing.assert_allclose(
        [dict(top)[token] for token in range(3)], scipy.special.log_softmax([3, -2, 0]), atol=1e-6
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "draw",
    [SampleRequest(0), SampleRequest(0, temperature=1, top_k=1), SampleRequest(0, token=0, top_logprobs=0)],
)
def test_a_logit_that_is_not_finite_never_gives_a_token(value, draw):
    assert sample([9.0] * 40 + [value], [draw]) == [NOT_FINITE]


def test_masking_everything_gives_no_token():
    draw = SampleRequest(0, biased=np.array([0, 1], np.int32), biases=np.full(2, -np.inf, np.float32))
    assert sample([1.0, 2.0], [draw]) == [ALL_MASKED]


@pytest.mark.parametrize("wanted", [1, 7, 100, 1500, 3000, 10**6])
@pytest.mark.parametrize("order", ["random", "rising"])
def test_any_number_of_top_logprobs_come_best_first_and_then_by_id(wanted, order):
    logits = np.random.default_rng(2).integers(0, 400, 3000).astype(np.float32) / 64
    if order == "rising":
        logits.sort()
    ((_, _, top, _),) = with_logits(logits).sample([SampleRequest(0, top_logprobs=wanted)])
    assert [token for token, _ in top] == np.argsort(-logits, kind="stable")[:wanted].tolist()


@pytest.mark.parametrize("top_k", [1, 64, 65, 1000, 2999])
def test_top_k_cuts_a_nearly_flat_distribution_exactly(top_k):
    logits = np.random.default_rng(3).integers(0, 400, 3000).astype(np.float32) / 2**16
    draw = SampleRequest(0, temperature=1, top_k=top_k, top_logprobs=3000, processed_logprobs=True)
    ((_, _, top, _),) = with_logits(logits).sample([draw])
    assert [token for token, _ in top] == np.argsort(-logits, kind="stable")[:top_k].tolist()


def test_a_scored_token_has_its_place_in_the_top_list_as_its_rank():
    logits = np.random.default_rng(0).integers(-9, 9, 300).astype(np.float32)
    results = with_logits(logits).sample([SampleRequest(0, token, top_logprobs=300) for token in range(300)])
    for token, _, top, rank in results:
        assert top[rank - 1][0] == token
