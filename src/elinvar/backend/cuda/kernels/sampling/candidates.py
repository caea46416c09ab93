"""Narrows a row to a short list that holds its best tokens."""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.sampling.layout import GROUP, MASKED, TILE

MASKED_KEY = tl.constexpr(-0x7F800000)


@triton.jit
def _tempered(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return values if temperature is None else (values - peak) / temperature


@triton.jit
def _keys(values: tl.tensor) -> tl.tensor:
    """Integers that compare as the floats do."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _find_floor(keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Bisects for a key that `wanted` keys reach. More do only by a tie, and fewer if the rest are masked."""
    floor = tl.full((), MASKED_KEY + 1, tl.int32)
    too_high = tl.max(keys) + 1
    reaching = tl.sum((keys >= floor).to(tl.int32))
    if reaching > wanted:
        floor = tl.min(tl.where(keys > MASKED_KEY, keys, too_high))
    while (reaching > wanted) & (floor + 1 < too_high):
        middle = (floor & too_high) + ((floor ^ too_high) >> 1)  # Their mean, without overflow.
        above = tl.sum((keys >= middle).to(tl.int32))
        if above >= wanted:
            floor = middle
            reaching = above
        else:
            too_high = middle
    return floor


@triton.jit
def _list_best_groups(
    maxima: tl.tensor,
    groups: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    kept_groups: tl.tensor,
    MOST_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists up to `wanted` groups in order. Returns how many, and a key that each one's maximum reaches."""
    every = tl.arange(0, MOST_GROUPS)
    all_keys = _keys(_tempered(tl.load(maxima + every, every < groups, MASKED), peak, temperature))
    floor = _find_floor(all_keys, wanted)
    ties_left = wanted - tl.sum((all_keys > floor).to(tl.int32))
    count = tl.full((), 0, tl.int32)
    for first in range(0, groups, TILE):
        at = first + tl.arange(0, TILE)
        keys = _keys(_tempered(tl.load(maxima + at, at < groups, MASKED), peak, temperature))
        tied = (keys == floor).to(tl.int32)
        kept = ((keys > floor) | ((keys == floor) & (tl.cumsum(tied, 0) <= ties_left))).to(tl.int32)
        tl.store(kept_groups + count + tl.cumsum(kept, 0) - 1, at, kept != 0)
        count += tl.sum(kept)
        ties_left -= tl.sum(tied)
    tl.debug_barrier()
    return count, floor


@triton.jit
def gather_candidates(
    source: tl.tensor,
    maxima: tl.tensor,
    length: tl.tensor,
    is_list: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    kept_groups: tl.tensor,
    MOST_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Lists tempered `scores` and their `ids`, among them the `wanted` best of `source`. Returns how many.

    The best tokens lie in as many best groups, and reach the least of those groups' maxima. So there are
    at most `GROUP * wanted`, and seldom many more than `wanted`. `source` may be `scores`. If it `is_list`,
    `ids` has its tokens; otherwise it is a row. Without a peak and a temperature, values stay as they are.
    """
    kept_groups = kept_groups.to(tl.pointer_type(tl.int32))
    groups = (length + GROUP - 1) // GROUP
    groups, floor = _list_best_groups(maxima, groups, wanted, peak, temperature, kept_groups, MOST_GROUPS)
    count = tl.full((), 0, tl.int32)
    for first in range(0, groups * GROUP, TILE):
        at = first + tl.arange(0, TILE)
        in_groups = at < groups * GROUP
        places = tl.load(kept_groups + at // GROUP, in_groups, 0) * GROUP + at % GROUP
        values = _tempered(tl.load(source + places, in_groups & (places < length), MASKED), peak, temperature)
        kept = _keys(values) >= floor
        tokens = places
        if is_list:
            tokens = tl.load(ids + places, kept, 0)
        targets = count + tl.cumsum(kept.to(tl.int32), 0) - 1
        # Entries only move forward, onto places that have been read by now.
        tl.debug_barrier()
        tl.store(scores + targets, values, kept)
        tl.store(ids + targets, tokens, kept)
        count += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return count
