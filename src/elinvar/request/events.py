"""What comes out of the engine."""

from typing import Literal, TypeAlias

import msgspec

from elinvar.backend.base import BLOCK_SIZE
from elinvar.request.pooling import PoolingSettings, Task

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]

GRAMMAR_FAILED = "the grammar failed: "
"""How the `stop_reason` of an error begins, if the request's own grammar is at fault."""
NUMERICAL_FAULT = "the model computed a value that is not finite, or too large for the KV cache"
NOTHING_ALLOWED = "the sampling settings forbid every token"


class Logprob(msgspec.Struct, frozen=True, array_like=True):
    """A token's log-probability, and the likeliest tokens in its place with theirs, best first."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


class Event(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One token of one sample. The last event of a sample, and no other, has a `finish_reason`."""

    index: int
    """Which of the request's `n` samples this is."""
    seed: int
    """Replays this sample alone."""
    token_id: int | None = None
    """None only after an error, a cancellation or `max_tokens` 0."""
    text: str = ""
    """The text that became final with this token."""
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """For "stop", the end token, the stop string, or None if a format is complete. For "length",
    "max_tokens" or "max_model_len". For "error", what went wrong."""
    prompt_logprobs: list[Logprob] | None = None
    """On a sample's first event: the prompt's tokens from the second on."""
    cached_tokens: int = 0
    """On a sample's first event: prompt tokens that came from the cache. This alone varies."""
    _prompt_ranks: list[int] | None = None
    """Only on the events that carry a prompt's scores to a server: each token's rank."""
    _pooled: bytes | None = None
    """Only for a request with `pooling`: its vector or score, as little-endian float32."""


class Stats(msgspec.Struct, array_like=True):
    """The engine's state after a step, and its totals so far."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    steps: int = 0
    mixed_steps: int = 0
    """Steps that both read a prompt and continued an answer."""
    preemptions: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    state_slots: int = 0
    """How many sequences' recurrent state fits. These three are 0 for a model without any."""
    snapshots: int = 0
    max_snapshots: int = 0
    restored_tokens: int = 0
    """Those that --prefix-cache-dir has brought back into memory."""

    @property
    def used_tokens(self) -> int:
        return self.used_blocks * BLOCK_SIZE

    @property
    def total_tokens(self) -> int:
        return self.total_blocks * BLOCK_SIZE


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the engine settled on when it started."""

    fingerprint: str
    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    description: str
    architecture: str = ""
    """The `model_type` of its config."""
    hidden_size: int = 0
    parameters: int = 0
    """In its matrices."""
    weight_bytes: int = 0
    weights: str = ""
    """How they are stored, for people."""
    is_quantized: bool = False
    table_digests: dict[str, str] = {}
    """Of the original embedding and head."""
    pooling: PoolingSettings | None = None
    """Of an embedder or a reranker, whose inputs may have all of `max_model_len`."""

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"
