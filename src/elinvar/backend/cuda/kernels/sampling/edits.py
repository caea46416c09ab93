"""The repetition penalty, the biases and the masks, for one chunk of a row."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.sampling import layout
from elinvar.backend.cuda.kernels.sampling.layout import CHUNK, GROUP, MASKED, number

ENTRIES = tl.constexpr(512)  # Of a list, taken at a time.


@triton.jit
def _penalize(
    logits: tl.tensor,
    scores: tl.tensor,
    request: tl.tensor,
    lists: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> None:
    penalty = number(request + layout.PENALTY)
    repeated = lists + tl.load(request + layout.REPEATED)
    count = tl.load(request + layout.REPEATED + 1)
    for first in range(0, count, ENTRIES):
        at = first + tl.arange(0, ENTRIES)
        ids = tl.load(repeated + at, at < count, -1)
        in_chunk = (ids >= start) & (ids < end)
        values = tl.load(logits + ids, in_chunk, 1.0)
        penalized = tl.where(values > 0, tl.div_rn(values, penalty), values * penalty)
        tl.store(scores + ids, tl.minimum(penalized, 1e30), in_chunk)
    tl.debug_barrier()


@triton.jit
def _earliest(claims: tl.tensor, at: tl.tensor, pending: tl.tensor) -> tl.tensor:
    """Which pending entries are the first for their token. Entries that share a token race to write their
    places, and those before the winner try again, so the outcome does not depend on the races."""
    claiming = pending
    winners = at
    while tl.max(claiming.to(tl.int32)) > 0:
        tl.store(claims, at, claiming)
        tl.debug_barrier()
        winners = tl.load(claims, pending, -1)
        claiming = at < winners
        tl.debug_barrier()
    return pending & (at == winners)


@triton.jit
def _add_biases(
    scores: tl.tensor,
    claims: tl.tensor,
    request: tl.tensor,
    lists: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> None:
    """Adds a token's biases one at a time, in the order of the list."""
    biased = lists + tl.load(request + layout.BIASED)
    count = tl.load(request + layout.BIASED + 1)
    for first in range(0, count, ENTRIES):
        at = first + tl.arange(0, ENTRIES)
        ids = tl.load(biased + at, at < count, -1)
        biases = tl.load(biased + count + at, at < count, 0).to(tl.float32, bitcast=True)
        in_chunk = (ids >= start) & (ids < end)
        # Bans need no order, however often they name a token.
        tl.store(scores + ids, MASKED, in_chunk & (biases == MASKED))
        tl.debug_barrier()
        pending = in_chunk & (biases != MASKED)
        while tl.max(pending.to(tl.int32)) > 0:
            due = _earliest(claims + ids, at, pending)
            tl.store(scores + ids, tl.load(scores + ids, due, 0.0) + biases, due)
            tl.debug_barrier()
            pending = pending & ~due


@triton.jit
def edit(
    values: tl.tensor,
    logits: tl.tensor,
    scores: tl.tensor,
    claims: tl.tensor,
    request: tl.tensor,
    lists: tl.tensor,
    vocabulary: tl.tensor,
) -> tl.tensor:
    """Edits `values`, this program's chunk of `logits` as `[groups, GROUP]`. The lists of ids apply in
    memory, so it may overwrite that chunk of `scores` and of `claims`."""
    start = tl.program_id(1) * CHUNK
    groups = tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)[:, None]
    bits = tl.arange(0, GROUP)[None, :]
    if tl.load(request + layout.REPEATED + 1) + tl.load(request + layout.BIASED + 1) > 0:
        end = tl.minimum(start + CHUNK, vocabulary)
        tl.store(scores + groups * GROUP + bits, values)
        tl.debug_barrier()
        _penalize(logits, scores, request, lists, start, end)
        _add_biases(scores, claims, request, lists, start, end)
        values = tl.load(scores + groups * GROUP + bits)
        tl.debug_barrier()
    banned_words = tl.load(request + layout.BANNED + 1)
    allowed_words = tl.load(request + layout.ALLOWED + 1)
    if banned_words + allowed_words > 0:
        banned = tl.load(lists + tl.load(request + layout.BANNED) + groups, groups < banned_words, 0)
        allowed = tl.load(lists + tl.load(request + layout.ALLOWED) + groups, groups < allowed_words, -1)
        values = tl.where(((allowed & ~banned) >> bits & 1) != 0, values, MASKED)
    return values
