"""The top log-probabilities: one program lists a request's candidates, and several put them in order."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import wait_for_inputs
from elinvar.backend.cuda.kernels.sampling import layout
from elinvar.backend.cuda.kernels.sampling.candidates import gather_candidates
from elinvar.backend.cuda.kernels.sampling.cuts import OTHERS, OWN, read
from elinvar.backend.cuda.kernels.sampling.layout import number, own_scratch, reports_processed


@triton.jit(do_not_specialize=["first", "count", "vocabulary"])
def gather_top(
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
    """Lists candidates from the logits, or from the list that the filters left."""
    wait_for_inputs()
    index = first + tl.program_id(0)
    request = requests + index * layout.FIELDS
    token = tl.load(results + layout.TOKENS * count + index)
    wanted = tl.load(request + layout.TOP_LOGPROBS)
    if (token < 0) | (wanted <= 0):
        return
    scores, ids, parts, part_size = own_scratch(scratch, vocabulary)
    summary = parts + layout.SUMMARY * part_size
    processed = reports_processed(request)
    if processed & ((number(request + layout.TEMPERATURE) > 0) == 0):
        # A greedy choice is the only token left.
        length = tl.full((), 1, tl.int32)
        tl.store(scores, 0.0)
        tl.store(ids, token)
        tl.store(summary + layout.REPORTED_PEAK, 0.0)
        tl.store(summary + layout.NORMALIZER, 0.0)
    else:
        if processed:
            source = scores
            maxima = parts + layout.MAXIMA * part_size
            length = tl.load(summary + layout.LENGTH).to(tl.int32, bitcast=True)
        else:
            source = all_logits + tl.load(request + layout.ROW).to(tl.int64) * stride
            maxima = parts + layout.RAW_MAXIMA * part_size
            length = vocabulary
        kept_groups = parts + layout.KEPT_GROUPS * part_size
        length = gather_candidates(
            source, maxima, length, processed, wanted, None, None, scores, ids, kept_groups, MOST_GROUPS
        )
    tl.store(summary + layout.LENGTH, length.to(tl.float32, bitcast=True))
    tl.store(results + layout.TOP_COUNTS * count + index, tl.minimum(length, wanted))


@triton.jit(do_not_specialize=["first", "count", "vocabulary"])
def order_top(
    requests: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    vocabulary: tl.tensor,
) -> None:
    """Ranks `OWN` candidates against all the others, and writes those that are wanted at their ranks."""
    wait_for_inputs()
    index = first + tl.program_id(0)
    scores, ids, parts, part_size = own_scratch(scratch, vocabulary)
    summary = parts + layout.SUMMARY * part_size
    wanted = tl.load(results + layout.TOP_COUNTS * count + index)
    length = tl.load(summary + layout.LENGTH).to(tl.int32, bitcast=True)
    if (wanted == 0) | (tl.program_id(1) * OWN >= length):
        return
    own = tl.program_id(1) * OWN + tl.arange(0, OWN)
    values = read(scores, own, length)
    ranks = tl.zeros((OWN,), tl.int32)
    for first_other in range(0, length, OTHERS):
        others = first_other + tl.arange(0, OTHERS)[:, None]
        theirs = read(scores, others, length)
        is_ahead = (theirs > values[None, :]) | ((theirs == values[None, :]) & (others < own[None, :]))
        ranks += tl.sum(is_ahead.to(tl.int32), 0)
    logprobs = values - tl.load(summary + layout.REPORTED_PEAK) - tl.load(summary + layout.NORMALIZER)
    start = tl.load(requests + index * layout.FIELDS + layout.TOP_START)
    pairs = results + layout.COLUMNS * count + 2 * (start + ranks).to(tl.int64)
    tl.store(pairs, tl.load(ids + own), ranks < wanted)
    tl.store(pairs + 1, logprobs.to(tl.int32, bitcast=True), ranks < wanted)
