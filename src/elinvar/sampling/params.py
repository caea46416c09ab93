"""The settings of one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from elinvar.errors import RequestError
from elinvar.sampling import checks

MAX_TOP_LOGPROBS = 100
MAX_BEAMS = 256
FORMATS = ("json_schema", "regex", "choice", "grammar")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A value out of range raises `RequestError` at once.

    With the prompt, the seed and the model's fingerprint, these decide every bit of the answer.
    """

    n: int = 1
    """Independent samples, which share the prompt's memory."""
    seed: int | None = None
    """Random if not given. Every sample reports a seed that replays it alone."""
    temperature: float = 1.0
    """0 always takes the likeliest token."""
    top_k: int = 0
    """Keep this many of the likeliest tokens; 0 or -1 keeps all."""
    top_p: float = 1.0
    """Keep the fewest likeliest tokens whose probabilities add up to this; 0 keeps one."""
    min_p: float = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    typical_p: float = 1.0
    """Keep this much probability, from the tokens whose surprise is nearest to the entropy."""
    repetition_penalty: float = 1.0
    """Shrinks the logits of tokens in the prompt or the answer by this factor."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token in the answer."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that it is in the answer."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to these tokens' logits, from -100 to 100."""
    bad_words: str | Sequence[str] = ()
    """Words whose tokens are never completed, with or without a space before them."""
    allowed_token_ids: Sequence[int] | None = None
    """Only these tokens are generated. The answer can end at an end token only if that is among them."""
    json_schema: Any = None
    """The answer is JSON that fits this schema, given as a mapping, as JSON text or as a pydantic model."""
    regex: str | None = None
    """The whole answer matches this."""
    choice: Sequence[str] | None = None
    """The answer is one of these."""
    grammar: str | None = None
    """The answer follows this grammar, in Lark's syntax or in GBNF."""
    max_tokens: int | None = None
    """The most tokens to generate; without it, up to the context limit. 0 only scores the prompt."""
    min_tokens: int = 0
    """No end token or stop string ends the answer before it has this many tokens."""
    stop: str | Sequence[str] = ()
    """Strings that end the answer, wherever they fall in its tokens."""
    stop_token_ids: Sequence[int] = ()
    """Tokens that end the answer, besides the model's end tokens."""
    include_stop_str_in_output: bool = False
    """Keep the text of the stop string or stop token."""
    ignore_eos: bool = False
    """Treat the model's end tokens as ordinary ones."""
    allow_empty: bool | None = None
    """Let the answer end before it has a visible character. By default a raw completion may, and a
    chat answer may not."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""
    logprobs: int | None = None
    """Report each token's log-probability, with this many of the likeliest alternatives."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """Whether `logprobs` are the model's own, or those of the distribution that was sampled."""
    beam_width: int = 1
    """Above 1, beam search replaces sampling, and the `n` best beams come whole at the end."""
    length_penalty: float = 1.0
    """A finished beam's log-probability is divided by its length to this power."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal. It never changes an answer."""
    thinking_token_budget: int | None = None
    """In a chat, the most tokens of thinking. Then it is closed, and the model goes on to its answer."""

    def __post_init__(self) -> None:
        def normalize(name: str, check: Any, *bounds: object, optional: bool = False) -> None:
            """Replaces a field with the value that its check returns."""
            value = getattr(self, name)
            if value is not None or not optional:
                object.__setattr__(self, name, check(name, value, *bounds))

        normalize("beam_width", checks.integer, 1, MAX_BEAMS)
        normalize("length_penalty", checks.number, -100, 100)
        normalize("cache_salt", checks.text, optional=True)
        normalize("n", checks.integer, 1, self.beam_width if self.beam_width > 1 else checks.MAX_INT32)
        normalize("seed", checks.integer, -(2**63), 2**64 - 1, optional=True)
        normalize("temperature", checks.number, 0, 1000)
        normalize("top_k", checks.integer, -1)
        normalize("top_p", checks.number, 0, 1)
        normalize("min_p", checks.number, 0, 1)
        normalize("typical_p", checks.number, 0, 1)
        normalize("repetition_penalty", checks.positive_number, 1000)
        normalize("presence_penalty", checks.number, -2, 2)
        normalize("frequency_penalty", checks.number, -2, 2)
        normalize("logit_bias", _biases)
        normalize("bad_words", checks.texts)
        normalize("allowed_token_ids", _distinct_ids, optional=True)
        if self.allowed_token_ids == ():
            raise RequestError("allowed_token_ids", "must have at least one token id")
        normalize("json_schema", checks.json_schema, optional=True)
        normalize("regex", checks.text, optional=True)
        normalize("choice", checks.texts, optional=True)
        normalize("grammar", checks.text, optional=True)
        if len(given := [name for name in FORMATS if getattr(self, name) is not None]) > 1:
            raise RequestError(given[1], f"cannot be combined with {given[0]}")
        if self.choice == ():
            raise RequestError("choice", "must have at least one string")
        normalize("thinking_token_budget", checks.integer, 0, optional=True)
        normalize("max_tokens", checks.integer, 0, optional=True)
        normalize(
            "min_tokens", checks.integer, 0, checks.MAX_INT32 if self.max_tokens is None else self.max_tokens
        )
        normalize("stop", checks.texts)
        normalize("stop_token_ids", _distinct_ids)
        normalize("allow_empty", checks.flag, optional=True)
        for name in ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens"):
            normalize(name, checks.flag)
        for name in ("logprobs", "prompt_logprobs"):
            normalize(name, checks.integer, 0, MAX_TOP_LOGPROBS, optional=True)
        if self.logprobs_mode not in ("raw", "processed"):
            raise RequestError("logprobs_mode", "must be 'raw' or 'processed'")


def _distinct_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(dict.fromkeys(checks.token_ids(name, value)))


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError(name, "must map token ids to numbers")
    biases = (checks.number(name, bias, -100, 100) for bias in value.values())
    return dict(zip(checks.token_ids(name, value.keys()), biases, strict=True))
