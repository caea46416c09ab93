"""What a back end's sampler is asked, and what it answers."""

from typing import Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.weights import Floats

Ids: TypeAlias = NDArray[np.int32]

NOT_FINITE: Final = -1
"""In place of a token: a logit was NaN or infinite."""
ALL_MASKED: Final = -2
"""In place of a token: the biases and the mask forbid every one."""


class SampleRequest(NamedTuple):
    """How to choose or score one token. Edits and filters apply in the order of their steps:
    repetition penalty, biases, mask, temperature, top-k, top-p, min-p, typical-p."""

    row: int
    """Of the last run's logits."""
    token: int = -1
    """A token to score instead of choosing one."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0
    position: int = 0
    """With the seed, it decides the noise."""
    top_logprobs: int = -1
    """How many of the likeliest tokens to report; -1 for no log-probabilities at all."""
    processed_logprobs: bool = False
    repetition_penalty: float = 1.0
    repeated: Ids | None = None
    """The tokens that the repetition penalty applies to."""
    biased: Ids | None = None
    biases: Floats | None = None
    """Added to the logits of `biased`, in order. Minus infinity forbids a token."""
    allowed: NDArray[np.uint8] | None = None
    """A bit for each token, the lowest first. Those at 0 are forbidden."""


SampleResult: TypeAlias = tuple[int, float, list[tuple[int, float]], int]
"""A token (or NOT_FINITE, or ALL_MASKED), its log-probability, the top log-probabilities, and a rank.

The rank is a scored token's place among all, from 1 and in the order of the top ones. A chosen token's is 0.
"""
