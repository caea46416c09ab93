"""Turns a sequence's settings and history into the sampler's input for its next token."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, Self, TypeAlias

import numpy as np

from elinvar.backend.base import SampleRequest
from elinvar.sampling.params import SamplingParams

Counting: TypeAlias = Literal["answer", "text", "share of text"]
"""What the presence and frequency penalties count, on which protocols differ: occurrences in the
answer, occurrences in the prompt and the answer, or those divided by their length."""


class LogitRules:
    """One sample's penalties, biases and bad words.

    Its state is a function of the tokens accepted, so replaying them restores it.
    """

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        textless_ids: Collection[int],
        bad_sequences: Sequence[Sequence[int]],
        counting: Counting,
    ) -> None:
        self.answer: list[int] = []
        self._params = params
        self._seed = seed % 2**64
        self._prompt_length = len(prompt)
        self._bad_sequences = bad_sequences
        self._counting = counting
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] | None = None
        if params.presence_penalty or params.frequency_penalty:
            self._counts = Counter(() if counting == "answer" else prompt)
        fixed = {**params.logit_bias, **dict.fromkeys(textless_ids, -math.inf)}
        self._biased = np.array([*fixed], np.int32)
        self._biases = np.array([*fixed.values()], np.float32)

    def fork(self) -> Self:
        other = copy.copy(self)
        other.answer = list(self.answer)
        other._seen = copy.copy(self._seen)
        other._counts = copy.copy(self._counts)
        return other

    def accept(self, token: int) -> None:
        self.answer.append(token)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1

    def sample_request(self, row: int, forbidden: Collection[int]) -> SampleRequest:
        """How to sample the next token from this row of the logits, leaving out `forbidden` tokens."""
        params = self._params
        position = self._prompt_length + len(self.answer)
        biased = self._biased
        biases = self._biases
        banned = dict.fromkeys((*forbidden, *self._bad_endings()), -math.inf)
        if changing := self._penalties(position) | banned:
            biased = np.concatenate([biased, np.fromiter(changing, np.int32)])
            biases = np.concatenate([biases, np.fromiter(changing.values(), np.float32)])
        return SampleRequest(
            row=row,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            typical_p=params.typical_p,
            seed=self._seed,
            position=position,
            top_logprobs=-1 if params.logprobs is None else params.logprobs,
            processed_logprobs=params.logprobs_mode == "processed",
            repetition_penalty=params.repetition_penalty,
            repeated=np.fromiter(self._seen, np.int32) if self._seen else None,
            biased=biased if len(biased) else None,
            biases=biases if len(biased) else None,
        )

    def _penalties(self, length: int) -> dict[int, float]:
        """The presence and frequency penalties, as a bias for each token that has occurred."""
        if not self._counts:
            return {}
        presence = self._params.presence_penalty
        frequency = self._params.frequency_penalty
        if self._counting == "share of text":
            frequency /= length
        return {token: -(presence + frequency * count) for token, count in self._counts.items()}

    def _bad_endings(self) -> list[int]:
        """The tokens that would complete a bad sequence."""
        return [
            bad[-1]
            for bad in self._bad_sequences
            if len(bad) == 1 or self.answer[1 - len(bad) :] == list(bad[:-1])
        ]
