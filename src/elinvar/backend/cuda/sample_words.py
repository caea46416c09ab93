"""Sample requests as the words that the sampling kernels read, and their words as results."""

import struct
from collections.abc import Callable, Sequence
from itertools import repeat, starmap
from operator import is_, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Floats, Ids, SampleRequest, SampleResult
from elinvar.backend.cuda.kernels.sampling import layout

_NUMBERS = SampleRequest._fields.index("repeated")
_numbers_of = itemgetter(slice(_NUMBERS))
_pack_numbers = struct.Struct(f"<iififffQii?3xf{4 * (layout.FIELDS.value - layout.TOP_START.value)}x").pack
_repeated_of, _biased_of, _biases_of, _allowed_of = map(itemgetter, range(_NUMBERS, _NUMBERS + 4))

_MOST_MASKS = 64
_masks: dict[tuple[int, int], tuple[Ids | None, Ids, Floats]] = {}
"""By the identities of a request's `biased` and `biases`, which each entry keeps alive."""


class _Lists:
    """Arrays, end to end as words. Each method returns starts and lengths, as a request's fields."""

    def __init__(self) -> None:
        self.arrays = [np.empty(0, np.int32)]
        self._end = 0

    def add(self, words: Ids) -> tuple[int, ...]:
        start = self._end
        self.arrays.append(words)
        self._end += len(words)
        return start, len(words)

    def add_repeated(self, ids: Ids | None) -> tuple[int, ...]:
        return (0, 0) if ids is None else self.add(ids)

    def add_biased(self, ids: Ids | None, biases: Floats | None) -> tuple[int, ...]:
        """The fields BIASED and BANNED, of which at most one is used."""
        if ids is None or biases is None:
            return 0, 0, 0, 0
        if len(ids) != len(biases):
            raise ValueError("each biased token needs one bias")
        if (mask := _ban_mask(ids, biases)) is not None:
            return 0, 0, *self.add(mask)
        place = self.add(ids)
        self.add(biases.view(np.int32))
        return *place, 0, 0

    def add_allowed(self, mask: NDArray[np.uint8] | None) -> tuple[int, ...]:
        if mask is None:
            return 0, 0
        if len(mask) % 4:
            mask = np.pad(mask, (0, -len(mask) % 4))
        return self.add(mask.view(np.int32))


def encode(requests: Sequence[SampleRequest]) -> tuple[Ids, Ids]:
    """The requests' fields, as `[requests * FIELDS]`, and the lists that those point into."""
    lists = _Lists()
    if not requests:
        return lists.arrays[0], lists.arrays[0]
    words = np.frombuffer(bytearray().join(starmap(_pack_numbers, map(_numbers_of, requests))), np.int32)
    fields = words.reshape(len(requests), -1)
    wanted = np.maximum(fields[:-1, layout.TOP_LOGPROBS.value], 0)
    fields[1:, layout.TOP_START.value] = wanted.cumsum()
    repeated, biased, allowed = layout.REPEATED.value, layout.BIASED.value, layout.ALLOWED.value
    fields[:, repeated:biased] = _place(requests, lists.add_repeated, _repeated_of)
    fields[:, biased:allowed] = _place(requests, lists.add_biased, _biased_of, _biases_of)
    fields[:, allowed:] = _place(requests, lists.add_allowed, _allowed_of)
    return words, np.concatenate(lists.arrays)


def advance(fields: Ids) -> None:
    """Moves each of the requests that `encode` gave one position on."""
    fields[layout.POSITION.value :: layout.FIELDS.value] += 1


def _place(
    requests: Sequence[SampleRequest], add: Callable[..., tuple[int, ...]], *getters: Callable[[Any], Any]
) -> tuple[int, ...] | NDArray[Any]:
    """Adds some of each request's arrays, once for all that share them. Returns the requests' fields."""
    if all(all(map(is_, map(get, requests), repeat(get(requests[0])))) for get in getters):
        return add(*(get(requests[0]) for get in getters))
    columns = [list(map(get, requests)) for get in getters]
    keys = list(zip(*(map(id, column) for column in columns), strict=True))
    distinct = dict(zip(keys, zip(*columns, strict=True), strict=True))
    places = np.array(list(starmap(add, distinct.values())))
    numbers = {key: number for number, key in enumerate(distinct)}
    return places.take(list(map(numbers.__getitem__, keys)), 0)


def _ban_mask(ids: Ids, biases: Floats) -> Ids | None:
    """A bit for each of the tokens, if all are banned. Only read-only arrays qualify: those come again at
    every step, so a mask is worth making, and it spares the kernel a trip through memory."""
    if ids.flags.writeable or biases.flags.writeable:
        return None
    key = id(ids), id(biases)
    if (known := _masks.get(key)) is None:
        mask = None
        if len(ids) and (biases == -np.inf).all():
            is_banned = np.zeros(ids.max() // 32 * 32 + 32, bool)
            is_banned[ids] = True
            mask = np.packbits(is_banned, bitorder="little").view(np.int32)
        if len(_masks) >= _MOST_MASKS:
            _masks.clear()
        known = _masks[key] = mask, ids, biases
    return known[0]


def decode(requests: Sequence[SampleRequest], words: Ids) -> list[SampleResult]:
    columns = words[: layout.COLUMNS.value * len(requests)].reshape(layout.COLUMNS.value, len(requests))
    tokens = columns[layout.TOKENS.value].tolist()
    logprobs = columns[layout.LOGPROBS.value].view(np.float32).tolist()
    tops = _decode_tops(requests, columns[layout.TOP_COUNTS.value].tolist(), words[columns.size :])
    return list(zip(tokens, logprobs, tops, columns[layout.RANKS.value].tolist(), strict=True))


def _decode_tops(
    requests: Sequence[SampleRequest], counts: list[int], words: Ids
) -> list[list[tuple[int, float]]]:
    """Each request has room for as many pairs as it asked for, and may have filled fewer."""
    if not any(counts):
        return [[] for _ in requests]
    pairs = list(zip(words[::2].tolist(), words[1::2].view(np.float32).tolist(), strict=False))
    tops = []
    start = 0
    for request, count in zip(requests, counts, strict=True):
        tops.append(pairs[start : start + count])
        start += max(request.top_logprobs, 0)
    return tops
