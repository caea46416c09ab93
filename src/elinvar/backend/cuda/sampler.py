"""Launches the sampling kernels that a step's requests need."""

from typing import Any

import numpy as np
import torch

from elinvar.backend.base import Ids, SampleRequest
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels.sampling import cuts, filters, layout, scan, top
from elinvar.backend.cuda.launching import cdiv
from elinvar.backend.cuda.sample_words import advance, decode, encode
from elinvar.backend.cuda.step import Tensor

__all__ = ["advance", "decode", "encode", "sample", "scratch_bytes", "tokens", "warm_up_requests"]

_WAVE = 256
"""The most requests that are sampled at once. Further waves use the same scratch."""
_LEAST_CAPACITY = 1 << 18
"""Vocabularies up to this size share their compiled kernels."""
_SCAN_WARPS = 4
_ROW_WARPS = 16
"""For a program that has a whole row to itself, and so should fill a multiprocessor."""


def sample(logits: Tensor, host_fields: Ids, fields: Any, lists: Any) -> Any:
    """Launches the kernels on copies of what `encode` gave. Returns the words for `decode`, on the device."""
    device = logits.data.device
    columns = host_fields.reshape(-1, layout.FIELDS.value)[:, : layout.TOP_START.value].T.copy()
    count = columns.shape[1]
    if not count:
        return torch.empty(0, dtype=torch.int32, device=device)
    vocabulary = logits.width
    stride = logits.stride
    most = columns.max(1).tolist()
    rows_exist = columns[layout.ROW.value].min() >= 0 and most[layout.ROW.value] < logits.count
    if not rows_exist or most[layout.TOKEN.value] >= vocabulary:
        raise ValueError("a sample request names a row or a token that does not exist")
    most_top = most[layout.TOP_LOGPROBS.value]
    pairs = int(np.maximum(columns[layout.TOP_LOGPROBS.value], 0).sum()) if most_top > 0 else 0
    may_filter = _may_filter(columns, most)

    results = torch.empty(layout.COLUMNS.value * count + 2 * pairs, dtype=torch.int32, device=device)
    scratch = torch.empty(scratch_bytes(count, vocabulary) // 4, dtype=torch.float32, device=device)
    chunks = cdiv(vocabulary, layout.CHUNK.value)
    most_groups = max(1 << (vocabulary - 1).bit_length(), _LEAST_CAPACITY) // layout.GROUP.value
    most_candidates = min(most_top * layout.GROUP.value, vocabulary)
    for first in range(0, count, _WAVE):
        wave = min(count - first, _WAVE)
        launching.launch(
            scan.scan_chunks,
            (wave, chunks),
            logits.data,
            fields,
            lists,
            scratch,
            first,
            vocabulary,
            stride,
            num_warps=_SCAN_WARPS,
        )
        arguments = logits.data, fields, scratch, results, first, count, vocabulary, stride
        launching.launch(scan.join_chunks, (wave,), *arguments, MOST_GROUPS=most_groups, num_warps=1)
        if may_filter:
            launching.launch(
                filters.apply_filters, (wave,), *arguments, MOST_GROUPS=most_groups, num_warps=_ROW_WARPS
            )
        if pairs:
            launching.launch(
                top.gather_top, (wave,), *arguments, MOST_GROUPS=most_groups, num_warps=_ROW_WARPS
            )
            grid = wave, cdiv(most_candidates, cuts.OWN.value)
            launching.launch(
                top.order_top, grid, fields, scratch, results, first, count, vocabulary, num_warps=4
            )
    return results


def _may_filter(columns: Ids, most: list[int]) -> bool:
    """Whether `layout.needs_filters` may hold for any of the requests. A positive float's word is too."""
    if most[layout.TEMPERATURE.value] <= 0:
        return False
    if any(most[field.value] > 0 for field in (layout.TOP_K, layout.MIN_P, layout.PROCESSED)):
        return True
    floats = columns.view(np.float32)
    return bool(floats[layout.TOP_P.value].min() < 1 or floats[layout.TYPICAL_P.value].min() < 1)


def tokens(words: Any, count: int) -> Any:
    """The `count` requests' tokens in what `sample` returned. NOT_FINITE and ALL_MASKED are negative."""
    return words[layout.TOKENS.value * count :][:count]


def scratch_bytes(count: int, vocabulary: int) -> int:
    """What `sample` allocates for `count` requests, apart from their results."""
    return 4 * min(count, _WAVE) * layout.scratch_words(vocabulary)


def warm_up_requests() -> list[SampleRequest]:
    """Requests for row 0 that launch every kernel, and so compile all that its vocabulary needs."""
    return [SampleRequest(0, temperature=1.0, top_k=1, top_logprobs=1)]
