"""Draws as the words that the sampling kernel reads, and its results as choices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from elinvar.backend.base import Ids, SampleRequest, SampleResult
from elinvar.backend.cpu import _kernels
from elinvar.backend.cuda import launching
from elinvar.backend.cuda.kernels import sampling


def encode(draws: Sequence[SampleRequest]) -> tuple[Ids, Ids]:
    """Each draw's fields, and the lists that those point into."""
    fields = np.zeros((len(draws), sampling.FIELDS.value), np.int32)
    lists, end = [np.empty(0, np.int32)], 0

    def listed(*arrays: Any) -> int:
        nonlocal end
        start = end
        lists.extend(array.view(np.int32) for array in arrays)
        end += sum(array.nbytes // 4 for array in arrays)
        return start

    for words, draw in zip(fields, draws, strict=True):
        words[[0, 1, 3, 9, 10]] = draw.row, draw.token, draw.top_k, draw.top_logprobs, draw.processed_logprobs
        words.view(np.float32)[[2, 4, 5, 6, 11]] = (
            draw.temperature,
            draw.top_p,
            draw.min_p,
            draw.typical_p,
            draw.repetition_penalty,
        )
        words.view(np.uint32)[7:9] = _kernels.noise_key(draw.seed, draw.position)
        if draw.repeated is not None:
            words[12:14] = listed(draw.repeated), len(draw.repeated)
        if draw.biased is not None:
            # Threads would race for a token that has several biases.
            ids, places = np.unique(draw.biased, return_inverse=True)
            words[14:16] = listed(ids, np.bincount(places, draw.biases).astype(np.float32)), len(ids)
        words[16] = -1 if draw.allowed is None else listed(np.pad(draw.allowed, (0, -len(draw.allowed) % 4)))
    return fields.ravel(), np.concatenate(lists)


def sample(logits: Any, vocabulary: int, draws: Sequence[SampleRequest], fields: Any, lists: Any) -> Any:
    """Returns the results, still on the device."""
    if any(not 0 <= draw.row < len(logits) or draw.token >= vocabulary for draw in draws):
        raise ValueError("a draw names a row or a token that does not exist")
    width = 2 + 2 * max([0, *(draw.top_logprobs for draw in draws)])
    results = torch.zeros((len(draws), width), dtype=torch.int32, device=logits.device)
    scores, stride = logits.new_empty((len(draws), logits.shape[1])), logits.shape[1]
    launching.launch(
        sampling.sample,
        (len(draws),),
        logits,
        scores,
        fields,
        lists,
        results,
        width,
        VOCABULARY=vocabulary,
        STRIDE=stride,
        num_warps=8,
    )
    return results.flatten()


def decode(draws: Sequence[SampleRequest], results: Ids) -> list[SampleResult]:
    choices: list[SampleResult] = []
    for draw, words in zip(draws, results.reshape(len(draws), -1) if draws else (), strict=True):
        ids, logprobs = words[::2].tolist(), words[1::2].view(np.float32).tolist()
        ranks = range(1, draw.top_logprobs + 1) if ids[0] >= 0 else ()
        choices.append(
            (ids[0], logprobs[0], [(ids[rank], logprobs[rank]) for rank in ranks if ids[rank] >= 0])
        )
    return choices
