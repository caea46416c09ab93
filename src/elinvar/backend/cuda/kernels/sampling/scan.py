"""The pass over the vocabulary that every request makes. It draws as if there were no filters."""

import triton
import triton.language as tl

from elinvar.backend import sampling
from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.kernels.sampling import layout
from elinvar.backend.cuda.kernels.sampling.edits import edit
from elinvar.backend.cuda.kernels.sampling.layout import (
    CHUNK,
    GROUP,
    MASKED,
    needs_filters,
    number,
    own_scratch,
    reports_processed,
)
from elinvar.backend.cuda.kernels.sampling.noise import gumbel_noise, noise_key

NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
ALL_MASKED = tl.constexpr(sampling.ALL_MASKED)
FAULTY = tl.constexpr(float("inf"))

# What is found in a chunk.
PEAK = tl.constexpr(0)  # Of the edited logits, or FAULTY.
WINNER = tl.constexpr(1)  # The token that would be chosen from this chunk alone.
NOISY = tl.constexpr(2)  # Its tempered score, taken from the chunk's peak, with its noise.
RAW_PEAK = tl.constexpr(3)
RAW_TOTAL = tl.constexpr(4)  # The sum of exp(logit - RAW_PEAK).
AHEAD = tl.constexpr(5)  # How many tokens rank ahead of the one that is scored.
FOUND = tl.constexpr(6)


@triton.jit(do_not_specialize=["first", "vocabulary"])
def scan_chunks(
    all_logits: tl.tensor,
    requests: tl.tensor,
    lists: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
) -> None:
    """The grid is `[requests, chunks]`."""
    wait_for_inputs()
    request = requests + (first + tl.program_id(0)) * layout.FIELDS
    scores, claims, parts, part_size = own_scratch(scratch, vocabulary)
    found = parts + layout.FINDINGS * part_size + tl.program_id(1) * FOUND
    token = tl.load(request + layout.TOKEN)
    top_logprobs = tl.load(request + layout.TOP_LOGPROBS)
    temperature = number(request + layout.TEMPERATURE)

    logits = all_logits + tl.load(request + layout.ROW).to(tl.int64) * stride
    groups = tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    # The stride bounds the load, since a multiple of 64 lets it be vectorized.
    raw = tl.load(logits + ids, ids < stride, 0.0)
    raw = tl.where(ids < vocabulary, tl.where(tl.abs(raw) < FAULTY, raw, FAULTY), MASKED)

    if top_logprobs >= 0:
        raw_maxima = tl.max(raw, 1)
        raw_peak = tl.max(raw_maxima)
        tl.store(parts + layout.RAW_MAXIMA * part_size + groups, raw_maxima)
        tl.store(found + RAW_PEAK, raw_peak)
        tl.store(found + RAW_TOTAL, tl.sum(tl.exp(raw - raw_peak)))
        if token >= 0:
            own = tl.load(logits + token)
            ahead = tl.sum(((raw > own) | ((raw == own) & (ids < token))).to(tl.int32))
            tl.store(found + AHEAD, ahead.to(tl.float32, bitcast=True))
    if token >= 0:
        tl.store(found + PEAK, tl.max(raw))
        return

    values = edit(raw, logits, scores, claims, request, lists, vocabulary)
    values = tl.where((raw < FAULTY) & (values < FAULTY), values, FAULTY)
    peak = tl.max(values)
    best = peak
    if temperature > 0:
        if needs_filters(request, vocabulary):
            tl.store(scores + ids, values)
            tl.store(parts + layout.MAXIMA * part_size + groups, tl.max(values, 1))
        if tl.abs(peak) < FAULTY:
            values = (values - peak) / temperature + gumbel_noise(ids, noise_key(request))
            best = tl.max(values)
    winner = tl.min(tl.where(values == best, ids, vocabulary - 1))
    tl.store(found + PEAK, peak)
    tl.store(found + WINNER, winner.to(tl.float32, bitcast=True))
    tl.store(found + NOISY, best)


@triton.jit(do_not_specialize=["first", "count", "vocabulary"])
def join_chunks(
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
    """Fills in a request's column of the results, which the later kernels may revise, and its summary."""
    wait_for_inputs()
    index = first + tl.program_id(0)
    request = requests + index * layout.FIELDS
    _, _, parts, part_size = own_scratch(scratch, vocabulary)
    summary = parts + layout.SUMMARY * part_size
    chunks = tl.arange(0, MOST_GROUPS * GROUP // CHUNK)
    exists = chunks * CHUNK < vocabulary
    found = parts + layout.FINDINGS * part_size + chunks * FOUND
    token = tl.load(request + layout.TOKEN)
    is_scored = token >= 0
    top_logprobs = tl.load(request + layout.TOP_LOGPROBS)
    temperature = number(request + layout.TEMPERATURE)

    peaks = tl.load(found + PEAK, exists, MASKED)
    noisy = tl.load(found + NOISY, exists, MASKED)
    winners = tl.load(found + WINNER, exists, 0.0).to(tl.int32, bitcast=True)
    peak = tl.max(peaks)
    tl.store(summary + layout.PEAK, peak)
    if token < 0:
        merits = peaks
        if temperature > 0:
            merits = tl.where(peaks > MASKED, (peaks - peak) / temperature + noisy, MASKED)
        token = tl.min(tl.where(merits == tl.max(merits), winners, vocabulary - 1))
    token = tl.where(peak == FAULTY, NOT_FINITE, tl.where(peak == MASKED, ALL_MASKED, token))

    logprob = tl.full((), 0.0, tl.float32)
    rank = tl.full((), 0, tl.int32)
    if (token >= 0) & (top_logprobs >= 0):
        raw_peaks = tl.load(found + RAW_PEAK, exists, MASKED)
        raw_peak = tl.max(raw_peaks)
        normalizer = tl.log(tl.sum(tl.load(found + RAW_TOTAL, exists, 0.0) * tl.exp(raw_peaks - raw_peak)))
        tl.store(summary + layout.REPORTED_PEAK, raw_peak)
        tl.store(summary + layout.NORMALIZER, normalizer)
        logit = tl.load(all_logits + tl.load(request + layout.ROW).to(tl.int64) * stride + token)
        # Once processed, a greedy choice is certain.
        logprob = tl.where(reports_processed(request), 0.0, logit - raw_peak - normalizer)
        if is_scored:
            rank = tl.sum(tl.load(found + AHEAD, exists, 0.0).to(tl.int32, bitcast=True)) + 1
    tl.store(results + layout.TOKENS * count + index, token)
    tl.store(results + layout.LOGPROBS * count + index, logprob.to(tl.int32, bitcast=True))
    tl.store(results + layout.RANKS * count + index, rank)
    tl.store(results + layout.TOP_COUNTS * count + index, 0)
