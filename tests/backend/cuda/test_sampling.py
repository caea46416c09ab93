"""The GPU's sampler against the CPU's, on rows of several chunks. On a GPU they are a real vocabulary's."""

import random

import numpy as np
import pytest

from elinvar.backend.base import ALL_MASKED, NOT_FINITE, SampleRequest
from elinvar.sampling.params import SamplingParams
from elinvar.sampling.rules import NO_IDS, LogitRules
from tests.support.programs import with_logits

pytest.importorskip("triton")

import torch

from elinvar.backend.cuda import launching, sampler
from elinvar.backend.cuda.step import as_tensor

ON_GPU = not launching.INTERPRETED
DEVICE = "cuda" if ON_GPU else "cpu"
VOCABULARY = 151_937 if ON_GPU else 4_203
REPEATS = 20 if ON_GPU else 1
TOLERANCE = 5e-5 if ON_GPU else 1e-5
"""The CPU's own normalizer is off by up to 1.5e-5 for these rows at a real vocabulary's size."""

FILTERS = [
    {"temperature": 0},
    {},
    {"top_k": 40},
    {"top_k": 700},
    {"top_p": 0.3},
    {"min_p": 0.2},
    {"typical_p": 0.7},
    {"top_k": 200, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9},
]


def ids(*tokens):
    return np.array(tokens, np.int32)


def floats(*values):
    return np.array(values, np.float32)


def normal(scale=1.0):
    return scale * np.random.default_rng(0).standard_normal(VOCABULARY, np.float32)


def sample(logits, requests):
    rows = as_tensor(np.array(logits, np.float32), DEVICE)
    rows.data[:, rows.width :] = float("nan")
    encoded = sampler.encode(requests)
    # An empty tensor has no address.
    words = [torch.tensor(np.pad(array, (0, 1)), device=DEVICE) for array in encoded]
    results = sampler.sample(rows, encoded[0], *words)
    decoded = sampler.decode(requests, results.cpu().numpy())
    assert sampler.tokens(results, len(requests)).tolist() == [token for token, *_ in decoded]
    return decoded


def assert_like_cpu(logits, requests):
    found = sample(logits, requests)
    expected = with_logits(*logits).sample(requests)
    for request, (token, logprob, top, rank), its in zip(requests, found, expected, strict=True):
        its_token, its_logprob, its_top, its_rank = its
        assert (token, rank, list(dict(top))) == (its_token, its_rank, list(dict(its_top))), request
        np.testing.assert_allclose(
            [logprob, *dict(top).values()], [its_logprob, *dict(its_top).values()], atol=TOLERANCE
        )
    return found


def draws(row, settings, count=REPEATS):
    rng = random.Random(str(settings))
    return [
        SampleRequest(row, temperature=0.8, seed=rng.getrandbits(64), position=rng.getrandbits(20))._replace(
            **settings
        )
        for _ in range(count)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("processed", [False, True])
def test_filters_draw_the_cpus_tokens_from_peaked_and_from_tied_rows(processed):
    report = {"top_logprobs": 20 if ON_GPU else 4, "processed_logprobs": processed}
    requests = [
        request for settings in FILTERS for row in (0, 1) for request in draws(row, settings | report)
    ]
    assert_like_cpu([normal(3), normal().round()], requests)


@pytest.mark.slow
def test_ties_go_to_the_lowest_ids_across_chunks():
    tied = [5, 2047, 2048, VOCABULARY - 1]
    row = np.full(VOCABULARY, -30, np.float32)
    row[tied] = [-0.0, 0.0, -0.0, 0.0]
    kept = {"top_logprobs": 5, "processed_logprobs": True}
    requests = [
        SampleRequest(0, top_logprobs=6),
        SampleRequest(0, 2048, top_logprobs=0),
        SampleRequest(0, temperature=1, top_k=3, **kept),
        SampleRequest(0, temperature=1, top_p=0.4, **kept),
        SampleRequest(1, top_logprobs=100 if ON_GPU else 3),
        *draws(1, {"top_p": 0.01}),
        *draws(1, {"top_k": 3}),
    ]
    greedy, scored, by_count, by_mass, *_ = assert_like_cpu([row, np.zeros(VOCABULARY)], requests)
    assert list(dict(greedy[2])) == [*tied, 0, 1]
    assert scored[3] == 3
    assert list(dict(by_count[2])) == tied[:3]
    assert list(dict(by_mass[2])) == tied[:2]


@pytest.mark.slow
def test_a_beam_may_ask_for_the_whole_vocabulary():
    row = normal().round(1)[: None if ON_GPU else 700]
    deep = SampleRequest(0, temperature=1, top_logprobs=len(row) + 9, processed_logprobs=True)
    requests = [deep._replace(biased=ids(3), biases=floats(-np.inf)), SampleRequest(0, top_logprobs=2)]
    (_, _, top, _), _ = assert_like_cpu([row], requests)
    assert len(top) == len(row) - 1


def test_a_tokens_biases_are_added_in_order():
    # Only in this order do the large ones swallow the 7 and leave the 3.
    biased = ids(*[2050, 9] * 4, *range(10, 600), 2050)
    biases = floats(2**30, 0, 7, 1, -(2**30), -np.inf, 3, 1, *[0.5] * 590, 1)
    request = SampleRequest(
        0, temperature=1, top_k=2, top_logprobs=2, processed_logprobs=True, biased=biased, biases=biases
    )
    ((_, _, ((best, high), (second, low)), _),) = assert_like_cpu([np.zeros(VOCABULARY)], [request])
    assert (best, second) == (2050, 10)
    assert high - low == pytest.approx(3.5)


@pytest.mark.slow
def test_edits_reach_every_chunk():
    row = normal(3)
    best = np.argsort(-row).astype(np.int32)
    allowed = np.random.default_rng(1).integers(0, 256, -(-VOCABULARY // 8), np.uint8)
    rules = LogitRules(SamplingParams(), [0], best[:300:2], [], [], "answer")
    bans = rules.sample_request(0, 0, best[1:2], None)
    edits = [
        {"repeated": np.tile(best[:600], 2), "repetition_penalty": 1.7},
        {"allowed": allowed},
        {"biased": bans.biased, "biases": bans.biases},
        {"biased": bans.biased, "biases": bans.biases, "allowed": allowed},
    ]
    report = {"top_k": 30, "top_logprobs": 30, "processed_logprobs": True}
    requests = [
        request
        for edit in edits
        for rest in ({"temperature": 0}, report)
        for request in draws(0, edit | rest)
    ]
    assert_like_cpu([row], requests)


@pytest.mark.slow
def test_faults_stay_with_their_requests():
    rows = np.tile(normal(), (4, 1))
    rows[:3, [0, 3000, -1]] = np.diag([np.nan, np.inf, -np.inf])
    nothing = np.zeros(-(-VOCABULARY // 8), np.uint8)
    last_only = nothing.copy()
    last_only[-1] = 1 << (VOCABULARY - 1) % 8
    draw = SampleRequest(3, temperature=1, top_p=0.5, top_logprobs=2)
    requests = [
        draw._replace(row=0, allowed=nothing),
        draw._replace(row=1, token=4),
        SampleRequest(2),
        draw._replace(allowed=nothing),
        draw._replace(allowed=last_only),
        draw._replace(temperature=1e-40),
    ]
    tokens = [token for token, *_ in assert_like_cpu(rows, requests)]
    assert tokens == [NOT_FINITE] * 3 + [ALL_MASKED, VOCABULARY - 1, rows[3].argmax()]


@pytest.mark.slow
def test_a_request_has_the_same_bits_alone_and_in_a_crowd(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(sampler, "_WAVE", 3)
    rows = [normal(3), normal(0.1)]
    requests = [
        request._replace(top_logprobs=index % 3, processed_logprobs=index % 4 == 2)
        for index, settings in enumerate(FILTERS)
        for request in draws(index % 2, settings, 2 * REPEATS if ON_GPU else 1)
    ]
    assert sample(rows, requests) == [sample(rows, [request])[0] for request in requests]


def test_requests_that_ban_the_same_tokens_share_one_mask():
    textless = np.arange(150_000, 150_300, dtype=np.int32)
    requests = [
        LogitRules(SamplingParams(), [0], textless, [], [], "answer").sample_request(row, row, NO_IDS, None)
        for row in range(50)
    ]
    assert len(sampler.encode(requests)[1]) == -(-150_300 // 32)


def test_scratch_is_bounded():
    assert sampler.scratch_bytes(8192, 262_144) == sampler.scratch_bytes(256, 262_144) < 600e6


@pytest.mark.parametrize("wrong", [SampleRequest(1), SampleRequest(-1), SampleRequest(0, token=3)])
def test_a_row_or_token_that_does_not_exist_is_refused(wrong):
    with pytest.raises(ValueError, match="does not exist"):
        sample([[1, 2, 3]], [wrong])
