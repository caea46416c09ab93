"""Turns a sequence's settings and history into the sampler's input for its next token."""

import copy
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Floats, Ids, SampleRequest
from elinvar.sampling.params import SamplingParams

Counting: TypeAlias = Literal["answer", "text", "share of text"]
"""What the presence and frequency penalties count, on which protocols differ: occurrences in the
answer, occurrences in the prompt and the answer, or those divided by their length."""

NO_IDS: Ids = np.empty(0, np.int32)


def as_ids(tokens: Collection[int]) -> Ids:
    return np.fromiter(tokens, np.int32, len(tokens))


class _Counts:
    """How often each token has occurred, in order of first occurrence. Every step reads all of it, so it is
    kept packed."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._ids = array("i")
        self._counts = array("i")

    def copy(self) -> "_Counts":
        other = _Counts()
        other._places = self._places.copy()
        other._ids = self._ids[:]
        other._counts = self._counts[:]
        return other

    def add(self, token: int) -> None:
        if token in self._places:
            self._counts[self._places[token]] += 1
        else:
            self._places[token] = len(self._ids)
            self._ids.append(token)
            self._counts.append(1)

    def ids(self) -> Ids:
        return np.frombuffer(self._ids.tobytes(), np.int32)

    def counts(self) -> Ids:
        return np.frombuffer(self._counts.tobytes(), np.int32)


class LogitRules:
    """One sample's penalties, biases, bad sequences and stop sequences.

    Its state is a function of the tokens accepted, so replaying them restores it. Forks share all that
    comes from the prompt and the settings, which is kept packed.
    """

    __slots__ = (
        "_bad_beginnings",
        "_bad_endings",
        "_biased",
        "_biases",
        "_counting",
        "_counts",
        "_fixed_bans",
        "_frequency",
        "_min_p",
        "_only_bans",
        "_penalizes_counts",
        "_penalizes_repeats",
        "_position",
        "_presence",
        "_processed_logprobs",
        "_prompt_counts",
        "_prompt_ids",
        "_recent",
        "_recent_bytes",
        "_repetition_penalty",
        "_stop_sequences",
        "_temperature",
        "_textless",
        "_top_k",
        "_top_logprobs",
        "_top_p",
        "_typical_p",
    )

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        textless_ids: Ids,
        bad_sequences: Sequence[Sequence[int]],
        stop_sequences: Sequence[Sequence[int]],
        counting: Counting,
    ) -> None:
        self._temperature = params.temperature
        self._top_k = params.top_k
        self._top_p = params.top_p
        self._min_p = params.min_p
        self._typical_p = params.typical_p
        self._top_logprobs = -1 if params.logprobs is None else params.logprobs
        self._processed_logprobs = params.logprobs_mode == "processed"
        self._repetition_penalty = params.repetition_penalty
        self._position = len(prompt)
        self._presence = params.presence_penalty
        self._frequency = params.frequency_penalty
        self._counting = counting
        self._penalizes_repeats = params.repetition_penalty != 1
        self._penalizes_counts = bool(self._presence or self._frequency)
        self._counts = _Counts()
        """Of the answer's tokens, if any penalty needs them."""
        reads_prompt = self._penalizes_repeats or (self._penalizes_counts and counting != "answer")
        self._prompt_ids = NO_IDS
        self._prompt_counts = NO_IDS
        if reads_prompt:
            self._prompt_ids, counts = np.unique(as_ids(prompt), return_counts=True)
            self._prompt_counts = counts.astype(np.int32)

        self._biased = as_ids(params.logit_bias)
        self._biases = np.fromiter(params.logit_bias.values(), np.float32)
        self._only_bans = not params.logit_bias and not self._penalizes_counts
        self._textless = _shared(textless_ids.tobytes())
        self._bad_beginnings = tuple(_packed(bad[:-1]) for bad in bad_sequences)
        self._bad_endings = as_ids([bad[-1] for bad in bad_sequences])
        self._fixed_bans = _bans(self._textless, b"") if self._only_bans and not bad_sequences else None
        """All its biases while nothing is forbidden, if they never change."""
        self._stop_sequences = tuple(_packed(run) for run in stop_sequences if run)
        self._recent = b""
        """The answer's last tokens, packed: as many as a bad sequence or a stop sequence can match."""
        self._recent_bytes = max(map(len, self._bad_beginnings + self._stop_sequences), default=0)

    @property
    def is_steady(self) -> bool:
        """Whether its requests do not depend on the tokens that it has accepted, but only on their number."""
        return self._fixed_bans is not None and not self._penalizes_repeats

    @property
    def at_stop_sequence(self) -> bool:
        return self._recent.endswith(self._stop_sequences)

    def fork(self) -> Self:
        other = copy.copy(self)
        if self._penalizes_repeats or self._penalizes_counts:
            other._counts = self._counts.copy()
        return other

    def accept(self, token: int) -> None:
        self._position += 1
        if self._penalizes_repeats or self._penalizes_counts:
            self._counts.add(token)
        if self._recent_bytes:
            self._recent = (self._recent + _packed([token]))[-self._recent_bytes :]

    def sample_request(
        self, row: int, seed: int, forbidden: Ids, allowed: NDArray[np.uint8] | None
    ) -> SampleRequest:
        """How to sample the next token from this row of the logits, leaving out `forbidden` tokens."""
        biased, biases = (forbidden is NO_IDS and self._fixed_bans) or self._all_biases(forbidden)
        repeated = np.concatenate([self._prompt_ids, self._counts.ids()]) if self._penalizes_repeats else None
        # This runs for every token, and `SampleRequest`'s own constructor takes twice as long.
        return tuple.__new__(
            SampleRequest,
            (
                row,
                -1,  # No token is scored.
                self._temperature,
                self._top_k,
                self._top_p,
                self._min_p,
                self._typical_p,
                seed % 2**64,
                self._position,
                self._top_logprobs,
                self._processed_logprobs,
                self._repetition_penalty,
                repeated,
                biased,
                biases,
                allowed,
            ),
        )

    def _all_biases(self, forbidden: Ids) -> tuple[Ids | None, Floats | None]:
        """The request's own biases, then the penalties, then the bans."""
        banned = forbidden.tobytes()
        if self._bad_beginnings:
            banned += self._completing_ids().tobytes()
        ban_ids, ban_biases = _bans(self._textless, banned)
        if self._only_bans:
            return ban_ids, ban_biases
        parts = [(self._biased, self._biases)] if len(self._biased) else []
        if self._penalizes_counts:
            parts.append(self._penalties())
        if ban_ids is not None and ban_biases is not None:
            parts.append((ban_ids, ban_biases))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([biases for _, biases in parts])

    def _penalties(self) -> tuple[Ids, Floats]:
        """The presence and frequency penalties, as a bias for each token that has occurred."""
        ids = self._counts.ids()
        counts = self._counts.counts()
        if self._counting != "answer":
            ids, counts = self._with_prompt_counts(ids, counts)
        frequency = self._frequency
        if self._counting == "share of text":
            frequency /= self._position
        return ids, (-(self._presence + frequency * counts)).astype(np.float32)

    def _with_prompt_counts(self, ids: Ids, counts: Ids) -> tuple[Ids, Ids]:
        places = np.searchsorted(self._prompt_ids, ids).clip(max=len(self._prompt_ids) - 1)
        in_prompt = self._prompt_ids[places] == ids
        totals = self._prompt_counts.copy()
        totals[places[in_prompt]] += counts[in_prompt]
        all_ids = np.concatenate([self._prompt_ids, ids[~in_prompt]])
        return all_ids, np.concatenate([totals, counts[~in_prompt]])

    def _completing_ids(self) -> Ids:
        """The tokens that would complete a bad sequence."""
        if not self._recent.endswith(self._bad_beginnings):
            return NO_IDS
        return self._bad_endings.compress([self._recent.endswith(begun) for begun in self._bad_beginnings])


@lru_cache(maxsize=4)
def _shared(packed: bytes) -> bytes:
    """The same object for equal bytes, so that requests hold one copy, and compare it in no time."""
    return packed


@lru_cache(maxsize=32)
def _bans(textless: bytes, others: bytes) -> tuple[Ids, Floats] | tuple[None, None]:
    """Packed ids, and biases that forbid them. Most requests ban the same tokens at every step, so they
    share these arrays, which are read-only so that a back end may keep what it makes of them."""
    if not textless and not others:
        return None, None
    ids = np.frombuffer(textless + others, np.int32)
    biases = np.full(len(ids), -np.inf, np.float32)
    biases.flags.writeable = False
    return ids, biases


def _packed(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()
