"""Turns a sequence's settings and history into its next draw."""

import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from elinvar.backend.base import Draw
from elinvar.sampling.params import SamplingParams


class LogitRules:
    """Its state is a function of the tokens accepted, so replaying them restores it."""

    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        textless_ids: Collection[int],
        bad_sequences: Sequence[list[int]],
    ) -> None:
        self._params = params
        self._seed = seed % 2**64
        self._prompt_length = len(prompt)
        self._answer: list[int] = []
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] | None = (
            Counter() if params.presence_penalty or params.frequency_penalty else None
        )
        self._fixed_biases = {**params.logit_bias, **dict.fromkeys(textless_ids, -math.inf)}
        self._bad_sequences = bad_sequences

    def accept(self, token: int) -> None:
        self._answer.append(token)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1

    def draw(self, row: int, forbidden: Collection[int]) -> Draw:
        params = self._params
        biased, biases = list(self._fixed_biases), list(self._fixed_biases.values())
        if self._counts:
            biased += self._counts
            biases += (
                -(params.presence_penalty + params.frequency_penalty * n) for n in self._counts.values()
            )
        for token in (*forbidden, *self._bad_endings()):
            biased.append(token)
            biases.append(-math.inf)
        return Draw(
            row=row,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            typical_p=params.typical_p,
            seed=self._seed,
            position=self._prompt_length + len(self._answer),
            alternatives=-1 if params.logprobs is None else params.logprobs,
            processed_logprobs=params.logprobs_mode == "processed",
            repetition_penalty=params.repetition_penalty,
            repeated=np.fromiter(self._seen, np.int32) if self._seen else None,
            biased=np.array(biased, np.int32) if biased else None,
            biases=np.array(biases, np.float32) if biased else None,
        )

    def _bad_endings(self) -> list[int]:
        """The tokens that would complete a bad sequence."""
        return [
            bad[-1]
            for bad in self._bad_sequences
            if len(bad) == 1 or self._answer[1 - len(bad) :] == bad[:-1]
        ]
