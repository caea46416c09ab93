"""Sample requests as the words that the sampling kernel reads, and its words as results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from elinvar.backend.base import Ids, SampleRequest, SampleResult
from elinvar.backend.cpu import _kernels
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels import sampling as kernels
from elinvar.backend.cuda.step import Tensor


class _Lists:
    """Arrays of any type, end to end as words."""

    def __init__(self) -> None:
        self.arrays = [np.empty(0, np.int32)]
        self._end = 0

    def add(self, array: NDArray[Any]) -> int:
        """Returns where the array starts."""
        start = self._end
        self.arrays.append(array.view(np.int32))
        self._end += array.nbytes // 4
        return start


def encode(requests: Sequence[SampleRequest]) -> tuple[Ids, Ids]:
    """The requests' fields, as `[requests * FIELDS]`, and the lists that those point into."""
    fields = np.zeros((len(requests), kernels.FIELDS.value), np.int32)
    lists = _Lists()
    for words, request in zip(fields, requests, strict=True):
        _encode_settings(request, words)
        _encode_edits(request, words, lists)
    return fields.ravel(), np.concatenate(lists.arrays)


def _encode_settings(request: SampleRequest, words: Ids) -> None:
    words[kernels.ROW.value] = request.row
    words[kernels.TOKEN.value] = request.token
    words[kernels.TOP_K.value] = request.top_k
    words[kernels.TOP_LOGPROBS.value] = request.top_logprobs
    words[kernels.PROCESSED.value] = request.processed_logprobs
    floats = words.view(np.float32)
    floats[kernels.TEMPERATURE.value] = request.temperature
    floats[kernels.TOP_P.value] = request.top_p
    floats[kernels.MIN_P.value] = request.min_p
    floats[kernels.TYPICAL_P.value] = request.typical_p
    floats[kernels.PENALTY.value] = request.repetition_penalty
    key = kernels.NOISE_KEY.value
    words.view(np.uint32)[key : key + 2] = _kernels.noise_key(request.seed, request.position)


def _encode_edits(request: SampleRequest, words: Ids, lists: _Lists) -> None:
    if request.repeated is not None:
        words[kernels.REPEATED.value] = lists.add(request.repeated)
        words[kernels.REPEATED_COUNT.value] = len(request.repeated)
    if request.biased is not None:
        # A token's biases are summed here, since threads would race for it.
        ids, indices = np.unique(request.biased, return_inverse=True)
        words[kernels.BIASED.value] = lists.add(ids)
        words[kernels.BIASED_COUNT.value] = len(ids)
        lists.add(np.bincount(indices, request.biases).astype(np.float32))
    if request.allowed is None:
        words[kernels.MASK.value] = -1
    else:
        words[kernels.MASK.value] = lists.add(np.pad(request.allowed, (0, -len(request.allowed) % 4)))


def sample(logits: Tensor, requests: Sequence[SampleRequest], fields: Any, lists: Any) -> Any:
    """Launches the kernel on what `encode` gave. Returns its words, still on the device."""
    if any(not 0 <= request.row < logits.count or request.token >= logits.width for request in requests):
        raise ValueError("a sample request names a row or a token that does not exist")
    pairs = 1 + max([0, *(request.top_logprobs for request in requests)])
    words = 2 * pairs + 1
    results = torch.zeros((len(requests), words), dtype=torch.int32, device=logits.data.device)
    scores = logits.data.new_empty((len(requests), logits.stride))
    launching.launch(
        kernels.sample,
        (len(requests),),
        logits.data,
        scores,
        fields,
        lists,
        results,
        words,
        VOCABULARY=logits.width,
        STRIDE=logits.stride,
        num_warps=8,
    )
    return results.flatten()


def decode(requests: Sequence[SampleRequest], words: Ids) -> list[SampleResult]:
    if not requests:
        return []
    results: list[SampleResult] = []
    for request, row in zip(requests, words.reshape(len(requests), -1), strict=True):
        pairs = row[:-1]
        ids = pairs[::2].tolist()
        logprobs = pairs[1::2].view(np.float32).tolist()
        ranks = range(1, request.top_logprobs + 1) if ids[0] >= 0 else ()
        top_logprobs = [(ids[rank], logprobs[rank]) for rank in ranks if ids[rank] >= 0]
        results.append((ids[0], logprobs[0], top_logprobs, int(row[-1])))
    return results
