"""Sampling, with the steps, the ties and the noise of csrc/runtime/sampler.cpp. A program serves one request.

Its passes over the vocabulary go through a row of global memory, with a barrier after each.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.primitives import wait_for_inputs

TILE = tl.constexpr(1024)
MASKED = tl.constexpr(-float("inf"))

# The words that describe a sample request, which sampler.py writes.
ROW = tl.constexpr(0)
TOKEN = tl.constexpr(1)
TEMPERATURE = tl.constexpr(2)
TOP_K = tl.constexpr(3)
TOP_P = tl.constexpr(4)
MIN_P = tl.constexpr(5)
TYPICAL_P = tl.constexpr(6)
NOISE_KEY = tl.constexpr(7)  # Two words.
TOP_LOGPROBS = tl.constexpr(9)
PROCESSED = tl.constexpr(10)
PENALTY = tl.constexpr(11)
REPEATED = tl.constexpr(12)  # Where its ids start in the lists.
REPEATED_COUNT = tl.constexpr(13)
BIASED = tl.constexpr(14)  # Likewise; the biases follow the ids.
BIASED_COUNT = tl.constexpr(15)
MASK = tl.constexpr(16)  # Likewise, or -1.
FIELDS = tl.constexpr(17)


@triton.jit
def _best(
    row: tl.tensor, below: tl.tensor, after: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest value and its first id, of those that rank behind the value `below` at id `after`."""
    best = tl.full((), MASKED, tl.float32)
    best_id = tl.full((), -1, tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(row + ids, ids < VOCABULARY, MASKED)
        values = tl.where((values < below) | ((values == below) & (ids > after)), values, MASKED)
        peak = tl.max(values)
        best_id = tl.where(peak > best, tl.min(tl.where(values == peak, ids, VOCABULARY)), best_id)
        best = tl.maximum(best, peak)
    return best, best_id


@triton.jit
def _moments(row: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The sums of exp(x - peak), and of that times x - peak."""
    total = tl.zeros((TILE,), tl.float32)
    moment = tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(row + ids, ids < VOCABULARY, MASKED) - peak
        total += tl.exp(values)
        moment += tl.exp(values) * tl.maximum(values, -1e30)
    return tl.sum(total), tl.sum(moment)


@triton.jit
def _ranked(
    scores: tl.tensor, first: tl.tensor, centre: tl.tensor, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's distance from the centre and its size, as integers, whose sums are exact."""
    ids = first + tl.arange(0, TILE)
    values = tl.load(scores + ids, ids < VOCABULARY, MASKED)
    sizes = (tl.exp(values) * 274877906944.0).to(tl.int64) if BY_MASS else (values > MASKED).to(tl.int64)
    return tl.abs(values - centre).to(tl.int32, bitcast=True).to(tl.int64), sizes


@triton.jit
def _keep_leading(
    scores: tl.tensor, centre: tl.tensor, wanted: tl.tensor, BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr
) -> None:
    """Keeps the fewest tokens nearest to the centre that make up a count, or a share of the mass.
    The distance at the cut is found four bits at a time."""
    cut = tl.zeros((), tl.int64)
    goal = wanted.to(tl.int64)
    before = tl.zeros((), tl.int64)
    for digit in range(8):
        shift = 28 - 4 * digit
        edges = cut + (tl.arange(1, 17).to(tl.int64) << shift)
        sums = tl.zeros((16,), tl.int64)
        for first in range(0, VOCABULARY, TILE):
            distances, sizes = _ranked(scores, first, centre, BY_MASS, VOCABULARY)
            sums += tl.sum(tl.where(distances[None, :] < edges[:, None], sizes[None, :], 0), 1)
        if digit == 0:
            if BY_MASS:
                goal = tl.maximum((tl.max(sums).to(tl.float64) * wanted.to(tl.float64)).to(tl.int64), 1)
            goal = tl.minimum(goal, tl.max(sums))
        cut += tl.sum((sums < goal).to(tl.int64)) << shift
        before = tl.maximum(before, tl.max(tl.where(sums < goal, sums, 0)))
    tl.debug_barrier()
    for first in range(0, VOCABULARY, TILE):
        distances, sizes = _ranked(scores, first, centre, BY_MASS, VOCABULARY)
        tied = tl.where(distances == cut, sizes, 0)
        ids = first + tl.arange(0, TILE)
        dropped = (distances > cut) | ((distances == cut) & (before + tl.cumsum(tied, 0) - tied >= goal))
        tl.store(scores + ids, MASKED, dropped & (ids < VOCABULARY))
        before += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _noise(ids: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ first_key) + second_key)
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) / 2147483648.0, 0.99999994)
    s = u / (2.0 - u)
    series = s * (2.0 + s * s * (2 / 3 + s * s * (2 / 5 + s * s * (2 / 7 + s * s * (2 / 9)))))
    return -tl.log(tl.where(u < 0.25, series, -tl.log(1.0 - u)))


@triton.jit
def _number(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _edit(
    logits: tl.tensor, scores: tl.tensor, request: tl.tensor, lists: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """Applies the repetition penalty, the biases and the mask."""
    penalty = _number(request + PENALTY)
    repeated = lists + tl.load(request + REPEATED)
    repeats = tl.load(request + REPEATED_COUNT)
    biased = lists + tl.load(request + BIASED)
    biases = tl.load(request + BIASED_COUNT)
    mask = tl.load(request + MASK)
    for first in range(0, repeats, TILE):
        at = first + tl.arange(0, TILE)
        ids = tl.load(repeated + at, at < repeats, 0)
        values = tl.load(logits + ids)
        tl.store(
            scores + ids,
            tl.minimum(tl.where(values > 0, values / penalty, values * penalty), 1e30),
            at < repeats,
        )
    tl.debug_barrier()
    for first in range(0, biases, TILE):
        at = first + tl.arange(0, TILE)
        ids = tl.load(biased + at, at < biases, 0)
        added = tl.load(biased + biases + at, at < biases, 0).to(tl.float32, bitcast=True)
        tl.store(scores + ids, tl.load(scores + ids, at < biases, 0.0) + added, at < biases)
    tl.debug_barrier()
    if mask >= 0:
        for first in range(0, VOCABULARY, TILE):
            ids = first + tl.arange(0, TILE)
            allowed = tl.load(lists + mask + ids // 32, ids < VOCABULARY, -1) >> ids % 32 & 1
            tl.store(scores + ids, MASKED, allowed == 0)
    tl.debug_barrier()


@triton.jit
def _filter(scores: tl.tensor, peak: tl.tensor, request: tl.tensor, VOCABULARY: tl.constexpr) -> None:
    temperature = _number(request + TEMPERATURE)
    top_k = tl.load(request + TOP_K)
    top_p = _number(request + TOP_P)
    min_p = _number(request + MIN_P)
    typical_p = _number(request + TYPICAL_P)
    tl.debug_barrier()
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        tl.store(
            scores + ids,
            (tl.load(scores + ids, ids < VOCABULARY, 0.0) - peak) / temperature,
            ids < VOCABULARY,
        )
    tl.debug_barrier()
    if (top_k > 0) & (top_k < VOCABULARY):
        _keep_leading(scores, 0.0, top_k, False, VOCABULARY)
    if top_p < 1:
        _keep_leading(scores, 0.0, top_p, True, VOCABULARY)
    if min_p > 0:
        for first in range(0, VOCABULARY, TILE):
            ids = first + tl.arange(0, TILE)
            tl.store(scores + ids, MASKED, tl.exp(tl.load(scores + ids, ids < VOCABULARY, 0.0)) < min_p)
    tl.debug_barrier()
    if typical_p < 1:
        total, moment = _moments(scores, 0.0, VOCABULARY)
        _keep_leading(scores, moment / total, typical_p, True, VOCABULARY)


@triton.jit
def _pick(scores: tl.tensor, request: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    peak, token = _best(scores, float("inf"), -1, VOCABULARY)
    if token < 0:
        token -= 1  # ALL_MASKED
    elif _number(request + TEMPERATURE) > 0:
        _filter(scores, peak, request, VOCABULARY)
        first_key = tl.load(request + NOISE_KEY).to(tl.uint32, bitcast=True)
        second_key = tl.load(request + NOISE_KEY + 1).to(tl.uint32, bitcast=True)
        best = tl.full((), MASKED, tl.float32)
        for first in range(0, VOCABULARY, TILE):
            ids = first + tl.arange(0, TILE)
            noisy = tl.load(scores + ids, ids < VOCABULARY, MASKED) + _noise(ids, first_key, second_key)
            highest = tl.max(noisy)
            token = tl.where(highest > best, tl.min(tl.where(noisy == highest, ids, VOCABULARY)), token)
            best = tl.maximum(best, highest)
    return token


@triton.jit
def _rank(logits: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    own = tl.load(logits + token)
    ahead = tl.zeros((TILE,), tl.int32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < VOCABULARY, MASKED)
        ahead += ((values > own) | ((values == own) & (ids < token))).to(tl.int32)
    return tl.sum(ahead) + 1


@triton.jit(do_not_specialize=["out_stride"])
def sample(
    all_logits: tl.tensor,
    all_scores: tl.tensor,
    requests: tl.tensor,
    lists: tl.tensor,
    results: tl.tensor,
    out_stride: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    """Fills a row of `results` with pairs of an id and a log-probability: the token's, then the top ones.

    The row's last word is the rank of a scored token.
    """
    wait_for_inputs()
    index = tl.program_id(0).to(tl.int64)
    request = requests + index * FIELDS
    scores = all_scores + index * STRIDE
    out = results + index * out_stride
    logits = all_logits + tl.load(request + ROW).to(tl.int64) * STRIDE
    fault = tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCABULARY, TILE):
        ids = first + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < VOCABULARY, 0.0)
        tl.store(scores + ids, values, ids < VOCABULARY)
        fault += values * 0.0
    tl.debug_barrier()
    if tl.sum(fault) != 0.0:
        tl.store(out, -1)  # NOT_FINITE
        return
    token = tl.load(request + TOKEN)
    top_logprobs = tl.load(request + TOP_LOGPROBS)
    processed = (tl.load(request + PROCESSED) > 0) & (token < 0)
    if token < 0:
        _edit(logits, scores, request, lists, VOCABULARY)
        token = _pick(scores, request, VOCABULARY)
    elif top_logprobs >= 0:
        tl.store(out + out_stride - 1, _rank(logits, token, VOCABULARY))
    tl.store(out, token)
    if (token < 0) | (top_logprobs < 0):
        return

    tl.debug_barrier()
    if (processed == 0) | (_number(request + TEMPERATURE) == 0):
        for first in range(0, VOCABULARY, TILE):
            ids = first + tl.arange(0, TILE)
            values = tl.where(
                processed, tl.where(ids == token, 0.0, MASKED), tl.load(logits + ids, ids < VOCABULARY, 0.0)
            )
            tl.store(scores + ids, values, ids < VOCABULARY)
    tl.debug_barrier()
    peak, best_id = _best(scores, float("inf"), -1, VOCABULARY)
    total, _ = _moments(scores, peak, VOCABULARY)
    tl.store(out + 1, (tl.load(scores + token) - peak - tl.log(total)).to(tl.int32, bitcast=True))
    value = peak
    for rank in range(1, top_logprobs + 1):
        tl.store(out + 2 * rank, best_id)
        tl.store(out + 2 * rank + 1, (value - peak - tl.log(total)).to(tl.int32, bitcast=True))
        value, best_id = _best(scores, value, best_id, VOCABULARY)
