"""Checks that a text's vector or score does not depend on the texts that are computed with it."""

import asyncio
import random
from collections.abc import Iterable
from typing import NamedTuple

from elinvar.tools.audit.findings import Finding, failed, inconclusive, passed
from elinvar.tools.audit.pooling_probe import PoolingProbe, Values, passages, values_difference
from elinvar.tools.audit.probe import Request, gather_all

_ARRIVAL_GAP = 0.002
_NEIGHBOURS = 4


class _Comparison(NamedTuple):
    request: Request
    position: int
    """The text's place in that request."""
    expected: Values
    found: Values


async def batch(probe: PoolingProbe) -> Finding:
    """Checks that results are the same alone and in batches of mixed length."""
    texts = passages()
    alone = await probe.ask_alone(texts)
    comparisons = []
    for part in (slice(None), slice(0, 2), slice(2, 7), slice(7, None)):
        comparisons += await _compare(probe, texts[part], alone[part])
    return _finding(probe, comparisons, "alone and in batches of 2, 5 and 12", "in a batch")


async def order(probe: PoolingProbe) -> Finding:
    """Checks that a batch's results are the same in any order."""
    texts = passages()
    first = await probe.ask(probe.request(texts))
    comparisons = []
    for seed in range(3):
        places = random.Random(seed).sample(range(len(texts)), len(texts))
        comparisons += await _compare(probe, [texts[at] for at in places], [first[at] for at in places])
    return _finding(probe, comparisons, "in 4 orders", "with the order of their batch")


async def load(probe: PoolingProbe) -> Finding:
    """Checks that a request's result is the same while other requests are being answered."""
    texts = passages()
    alone = await probe.ask_alone(texts)
    singles = [probe.request([text]) for text in texts]

    async def arrive(turn: int, request: Request) -> list[Values]:
        # Staggered, so that they join batches that have begun.
        await asyncio.sleep(turn * _ARRIVAL_GAP)
        return await probe.ask(request)

    comparisons = []
    for attempt in range(2):
        neighbours = [probe.request(passages(1 + attempt * _NEIGHBOURS + at)) for at in range(_NEIGHBOURS)]
        replies = await gather_all(arrive(*entry) for entry in enumerate(neighbours + singles))
        for request, expected, (found,) in zip(singles, alone, replies[_NEIGHBOURS:], strict=True):
            comparisons.append(_Comparison(request, 0, expected, found))
    return _finding(probe, comparisons, "alone and among 15 other requests", "among 15 other requests")


async def _compare(probe: PoolingProbe, texts: list[str], expected: Iterable[Values]) -> list[_Comparison]:
    request = probe.request(texts)
    pairs = zip(expected, await probe.ask(request), strict=True)
    return [_Comparison(request, position, *pair) for position, pair in enumerate(pairs)]


def _finding(probe: PoolingProbe, comparisons: list[_Comparison], if_same: str, if_changed: str) -> Finding:
    changes = [
        (each, change) for each in comparisons if (change := values_difference(each.expected, each.found))
    ]
    if changes:
        first, change = changes[0]
        largest = max(
            abs(a - b) for each, _ in changes for a, b in zip(each.expected, each.found, strict=False)
        )
        return failed(
            f"{len(changes)} of {len(comparisons)} {probe.noun}s changed {if_changed}, by up to "
            f"{largest:.1e}; first for the request's text {first.position}",
            first.request,
            change,
        )
    distinct = len({tuple(each.expected) for each in comparisons})
    if distinct == 1:
        return inconclusive(f"the server gives every text the same {probe.noun}")
    return passed(f"{len(comparisons)} {probe.noun}s had the same bits {if_same}")
