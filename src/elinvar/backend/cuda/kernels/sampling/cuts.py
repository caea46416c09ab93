"""Cuts a list of tempered scores at a count or at a share of the mass, by masking the rest.

Tokens rank by their distance from a centre, and then by their place. Sizes are integers, whose sums are
exact in any order.
"""

import triton
import triton.language as tl

from elinvar.backend.cuda.kernels.sampling.layout import MASKED, TILE

SHORT = tl.constexpr(512)  # Up to this length, comparing all pairs is less work than searching.
OWN = tl.constexpr(128)  # A block of pairs is `[OTHERS, OWN]`.
OTHERS = tl.constexpr(32)


@triton.jit
def mass_of(values: tl.tensor) -> tl.tensor:
    return (tl.exp(values) * 274877906944.0).to(tl.int64)  # 2^38


@triton.jit
def share_of(total: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return tl.maximum((total.to(tl.float64) * fraction.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def read(scores: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The scratch has room for whole tiles, and a load without a mask is vectorized."""
    return tl.where(at < length, tl.load(scores + at), MASKED)


@triton.jit
def _measure(values: tl.tensor, centre: tl.tensor, by_mass: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each token's distance from the centre, as its bits, and its size."""
    sizes = tl.where(by_mass, mass_of(values), (values > MASKED).to(tl.int64))
    return tl.abs(values - centre).to(tl.int32, bitcast=True), sizes


@triton.jit
def _cut_by_pairs(
    scores: tl.tensor, length: tl.tensor, centre: tl.tensor, goal: tl.tensor, by_mass: tl.tensor
) -> None:
    """Sums the sizes ahead of each token. One that is already masked changes no verdict, since the kept
    tokens reach the goal without it."""
    for first in range(0, length, OWN):
        own = first + tl.arange(0, OWN)[None, :]
        distances, _ = _measure(read(scores, own, length), centre, by_mass)
        ahead = tl.zeros((OTHERS, OWN), tl.int64)
        for first_other in range(0, length, OTHERS):
            others = first_other + tl.arange(0, OTHERS)[:, None]
            theirs, sizes = _measure(read(scores, others, length), centre, by_mass)
            ahead += tl.where((theirs < distances) | ((theirs == distances) & (others < own)), sizes, 0)
        tl.debug_barrier()
        tl.store(scores + own, MASKED, tl.sum(ahead, 0)[None, :] >= goal)
        tl.debug_barrier()


@triton.jit
def _cut_by_search(
    scores: tl.tensor, length: tl.tensor, centre: tl.tensor, goal: tl.tensor, by_mass: tl.tensor
) -> None:
    """Finds the distance at the cut, two bits to a pass, and then counts off the tokens at that distance."""
    cut = tl.zeros((), tl.uint32)
    before = tl.zeros((), tl.int64)
    for digit in range(16):
        step = tl.full((), 1 << 30, tl.uint32) >> 2 * digit
        below_1 = tl.zeros((TILE,), tl.int64)
        below_2 = tl.zeros((TILE,), tl.int64)
        below_3 = tl.zeros((TILE,), tl.int64)
        for first in range(0, length, TILE):
            distances, sizes = _measure(read(scores, first + tl.arange(0, TILE), length), centre, by_mass)
            below_1 += tl.where(distances.to(tl.uint32) < cut + step, sizes, 0)
            below_2 += tl.where(distances.to(tl.uint32) < cut + 2 * step, sizes, 0)
            below_3 += tl.where(distances.to(tl.uint32) < cut + 3 * step, sizes, 0)
        sums = (tl.sum(below_1), tl.sum(below_2), tl.sum(below_3))
        for edge in tl.static_range(3):
            cut = tl.where(sums[edge] < goal, cut + step, cut)
            before = tl.where(sums[edge] < goal, sums[edge], before)
    for first in range(0, length, TILE):
        at = first + tl.arange(0, TILE)
        distances, sizes = _measure(read(scores, at, length), centre, by_mass)
        is_tied = distances.to(tl.uint32) == cut
        tied = tl.where(is_tied, sizes, 0)
        is_late = before + tl.cumsum(tied, 0) - tied >= goal
        tl.debug_barrier()
        tl.store(scores + at, MASKED, (distances.to(tl.uint32) > cut) | (is_tied & is_late))
        before += tl.sum(tied)
    tl.debug_barrier()


@triton.jit
def share_of_list(scores: tl.tensor, length: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    masses = tl.zeros((TILE,), tl.int64)
    for first in range(0, length, TILE):
        masses += mass_of(read(scores, first + tl.arange(0, TILE), length))
    return share_of(tl.sum(masses), fraction)


@triton.jit
def keep_leading(
    scores: tl.tensor, length: tl.tensor, centre: tl.tensor, goal: tl.tensor, by_mass: tl.tensor
) -> None:
    """Keeps the fewest tokens nearest to the centre whose sizes reach the goal. The whole list must."""
    if length <= SHORT:
        _cut_by_pairs(scores, length, centre, goal, by_mass)
    else:
        _cut_by_search(scores, length, centre, goal, by_mass)
