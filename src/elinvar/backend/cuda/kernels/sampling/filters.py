"""Top-k, top-p, min-p and typical-p. A program serves one request."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.kernels.sampling import layout
from elinvar.backend.cuda.kernels.sampling.candidates import gather_candidates
from elinvar.backend.cuda.kernels.sampling.cuts import keep_leading, mass_of, read, share_of, share_of_list
from elinvar.backend.cuda.kernels.sampling.layout import (
    GROUP,
    MASKED,
    TILE,
    needs_filters,
    number,
    own_scratch,
    reports_processed,
)
from elinvar.backend.cuda.kernels.sampling.noise import gumbel_noise, noise_key

NO_PLACE = tl.constexpr(2**31 - 1)


@triton.jit
def _is_ahead(values: tl.tensor, ids: tl.tensor, own: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (values > own) | ((values == own) & (ids < token))


@triton.jit
def _in_top_p(
    scores: tl.tensor, vocabulary: tl.tensor, peak: tl.tensor, token: tl.tensor, request: tl.tensor
) -> tl.tensor:
    temperature = number(request + layout.TEMPERATURE)
    own = (tl.load(scores + token) - peak) / temperature
    total = tl.zeros((TILE,), tl.int64)
    ahead = tl.zeros((TILE,), tl.int64)
    for first in tl.range(0, vocabulary, TILE, num_stages=3):
        ids = first + tl.arange(0, TILE)
        values = (read(scores, ids, vocabulary) - peak) / temperature
        masses = mass_of(values)
        total += masses
        ahead += tl.where(_is_ahead(values, ids, own, token), masses, 0)
    return tl.sum(ahead) < share_of(tl.sum(total), number(request + layout.TOP_P))


@triton.jit
def _draw_ahead(
    scores: tl.tensor, vocabulary: tl.tensor, peak: tl.tensor, token: tl.tensor, request: tl.tensor
) -> tl.tensor:
    """Draws among the tokens that rank ahead of this one and pass min-p. It stays if there is none."""
    temperature = number(request + layout.TEMPERATURE)
    min_p = number(request + layout.MIN_P)
    key = noise_key(request)
    own = (tl.load(scores + token) - peak) / temperature
    best = tl.full((TILE,), MASKED, tl.float32)
    best_ids = tl.zeros((TILE,), tl.int32) + token
    for first in tl.range(0, vocabulary, TILE, num_stages=3):
        ids = first + tl.arange(0, TILE)
        values = (read(scores, ids, vocabulary) - peak) / temperature
        noisy = values + gumbel_noise(ids, key)
        wins = _is_ahead(values, ids, own, token) & (tl.exp(values) >= min_p) & (noisy > best)
        best = tl.where(wins, noisy, best)
        best_ids = tl.where(wins, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, NO_PLACE))


@triton.jit
def _draw_by_rejection(
    scores: tl.tensor, vocabulary: tl.tensor, peak: tl.tensor, token: tl.tensor, request: tl.tensor
) -> tl.tensor:
    """Applies top-p and min-p to a row's draw, without finding where they cut.

    Both keep leading tokens. So a token that they keep is also their draw, and if they drop it, their draw
    ranks ahead of it. On average that takes at most 1 + ln(1 / top_p) rounds, however flat the row is.
    """
    rejected = tl.full((), -1, tl.int32)
    while token != rejected:
        rejected = token
        weight = tl.exp((tl.load(scores + token) - peak) / number(request + layout.TEMPERATURE))
        is_kept = weight >= number(request + layout.MIN_P)
        if is_kept & (number(request + layout.TOP_P) < 1):
            is_kept = _in_top_p(scores, vocabulary, peak, token, request)
        if is_kept == 0:
            token = _draw_ahead(scores, vocabulary, peak, token, request)
    return token


@triton.jit
def _moments(scores: tl.tensor, length: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums of exp(x - peak), and of that times x - peak."""
    total = tl.zeros((TILE,), tl.float64)
    moment = tl.zeros((TILE,), tl.float64)
    for first in range(0, length, TILE):
        values = read(scores, first + tl.arange(0, TILE), length) - peak
        weights = tl.exp(values).to(tl.float64)
        total += weights
        moment += weights * tl.maximum(values, -1e30).to(tl.float64)
    return tl.sum(total), tl.sum(moment)


@triton.jit
def _filter_list(scores: tl.tensor, length: tl.tensor, top_k: tl.tensor, request: tl.tensor) -> None:
    """Each filter sees the distribution that the one before it left.

    The three that cut are turns of a loop, since each call of `keep_leading` takes long to compile.
    """
    min_p = number(request + layout.MIN_P)
    for turn in range(3):
        is_top_k = turn == 0
        is_typical = turn == 2
        if (min_p > 0) & is_typical:
            for first in range(0, length, TILE):
                at = first + tl.arange(0, TILE)
                tl.store(scores + at, MASKED, tl.exp(read(scores, at, length)) < min_p)
            tl.debug_barrier()
        fraction = number(request + tl.where(is_typical, layout.TYPICAL_P, layout.TOP_P))
        if tl.where(is_top_k, length > top_k, fraction < 1):
            centre = tl.zeros((), tl.float32)
            if is_typical:
                total, moment = _moments(scores, length, 0.0)
                centre = (moment / total).to(tl.float32)
            goal = top_k.to(tl.int64) if is_top_k else share_of_list(scores, length, fraction)
            keep_leading(scores, length, centre, goal, turn > 0)


@triton.jit
def _draw_from_list(scores: tl.tensor, ids: tl.tensor, length: tl.tensor, request: tl.tensor) -> tl.tensor:
    """Returns the place of the token in the list."""
    key = noise_key(request)
    best = tl.full((TILE,), MASKED, tl.float32)
    places = tl.zeros((TILE,), tl.int32)
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)
        noisy = read(scores, at, length) + gumbel_noise(tl.load(ids + at), key)
        places = tl.where(noisy > best, at, places)
        best = tl.maximum(best, noisy)
    return tl.min(tl.where(best == tl.max(best), places, NO_PLACE))


@triton.jit
def _summarize_list(
    scores: tl.tensor, length: tl.tensor, maxima: tl.tensor, summary: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Makes the list the distribution that is reported. Returns its peak and its normalizer."""
    peaks = tl.full((TILE // GROUP,), MASKED, tl.float32)
    for first in range(0, length, TILE):
        groups = first // GROUP + tl.arange(0, TILE // GROUP)
        largest = tl.max(read(scores, groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], length), 1)
        tl.store(maxima + groups, largest)
        peaks = tl.maximum(peaks, largest)
    peak = tl.max(peaks)
    total, _ = _moments(scores, length, peak)
    normalizer = tl.log(total.to(tl.float32))
    tl.store(summary + layout.REPORTED_PEAK, peak)
    tl.store(summary + layout.NORMALIZER, normalizer)
    tl.store(summary + layout.LENGTH, length.to(tl.float32, bitcast=True))
    return peak, normalizer


@triton.jit(do_not_specialize=["first", "count", "vocabulary"])
def apply_filters(
    all_logits: tl.tensor,
    requests: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    MOST_GROUPS: tl.constexpr,
) -> None:
    """Revises the token that the scan drew, and its log-probability."""
    wait_for_inputs()
    index = first + tl.program_id(0)
    request = requests + index * layout.FIELDS
    token = tl.load(results + layout.TOKENS * count + index)
    temperature = number(request + layout.TEMPERATURE)
    was_drawn = (token >= 0) & (tl.load(request + layout.TOKEN) < 0) & (temperature > 0)
    if (was_drawn & needs_filters(request, vocabulary)) == 0:
        return
    scores, ids, parts, part_size = own_scratch(scratch, vocabulary)
    maxima = parts + layout.MAXIMA * part_size
    summary = parts + layout.SUMMARY * part_size
    peak = tl.load(summary + layout.PEAK)
    reported_peak = tl.load(summary + layout.REPORTED_PEAK)
    normalizer = tl.load(summary + layout.NORMALIZER)
    top_k = tl.load(request + layout.TOP_K)
    top_k = tl.where(top_k > 0, tl.minimum(top_k, vocabulary), vocabulary)
    processed = reports_processed(request)

    # The filters alone decide how the token is drawn, so asking for log-probabilities cannot change it.
    draws_from_list = (top_k < vocabulary) | (number(request + layout.TYPICAL_P) < 1)
    if draws_from_list == 0:
        token = _draw_by_rejection(scores, vocabulary, peak, token, request)
    value = (tl.load(scores + token) - peak) / temperature
    if draws_from_list | processed:
        kept_groups = parts + layout.KEPT_GROUPS * part_size
        length = gather_candidates(
            scores,
            maxima,
            vocabulary,
            False,
            top_k,
            peak,
            temperature,
            scores,
            ids,
            kept_groups,
            MOST_GROUPS,
        )
        _filter_list(scores, length, top_k, request)
        if draws_from_list:
            place = _draw_from_list(scores, ids, length, request)
            token = tl.load(ids + place)
            value = tl.load(scores + place)
        if processed:
            reported_peak, normalizer = _summarize_list(scores, length, maxima, summary)

    tl.debug_barrier()  # Every thread has read the scan's token.
    tl.store(results + layout.TOKENS * count + index, token)
    if tl.load(request + layout.TOP_LOGPROBS) >= 0:
        logit = tl.load(all_logits + tl.load(request + layout.ROW).to(tl.int64) * stride + token)
        logprob = tl.where(processed, value, logit) - reported_peak - normalizer
        tl.store(results + layout.LOGPROBS * count + index, logprob.to(tl.int32, bitcast=True))
