"""The one measure of a request's cost: the memory that it takes, in all processes, until it is answered.

The constants are bytes. `benchmarks.isolation` measures requests whose cost is near the limit.
"""

import msgspec

from elinvar.errors import ContextLengthError, RequestError
from elinvar.request.request import Request
from elinvar.server.limits import Limits

_PROMPT_TOKEN = 64
_PROMPT_TOKEN_OF_SEQUENCE = 8
_ANSWER_TOKEN = 24
_LOGPROB = 16
# A search keeps its beams as Python's objects until it ends.
_BEAM_FACTOR = 12
# The copies of a request's settings, besides one for each sequence.
_SETTINGS_COPIES = 2
# So much is presumed to be held of an answer that has no limit, or is streamed. `Generation` fails a
# request that outgrows the limit all the same.
_PRESUMED_TOKENS = 1024


def request_cost(request: Request, context: int, is_streamed: bool) -> int:
    params = request.params
    prompt = len(request.prompt) * (_PROMPT_TOKEN + request.sequences * _PROMPT_TOKEN_OF_SEQUENCE)
    prompt += len(request.prompt) * _logprobs_cost(params.prompt_logprobs)
    answer = _held_tokens(request, context, is_streamed) * (_ANSWER_TOKEN + _logprobs_cost(params.logprobs))
    if params.beam_width > 1:
        answer *= _BEAM_FACTOR
    settings = msgspec.msgpack.encode(
        [params, request.bad_sequences, request.stop_sequences, request.grammar]
    )
    return prompt + request.sequences * answer + (request.sequences + _SETTINGS_COPIES) * len(settings)


def _held_tokens(request: Request, context: int, is_streamed: bool) -> int:
    """How many of an answer's tokens are in memory at once."""
    params = request.params
    max_tokens = context if params.max_tokens is None else params.max_tokens
    longest = min(max_tokens, context - len(request.prompt))
    if params.beam_width > 1:
        return longest
    if is_streamed:
        return min(longest, _PRESUMED_TOKENS)
    if max_tokens < context or params.ignore_eos:
        return longest
    return min(longest, max(_PRESUMED_TOKENS, params.min_tokens))


def _logprobs_cost(alternatives: int | None) -> int:
    """For one position: its token, its alternatives, and its place in a list."""
    return 0 if alternatives is None else _LOGPROB * (alternatives + 2)


class CostMeter:
    """Adds up the cost of one client's request, and refuses it as soon as that is over the limit.

    It is the `InputLimits` of that request's input processor.
    """

    def __init__(self, limits: Limits, context: int, body_bytes: int) -> None:
        self.is_streamed = False
        """Whether the reply forgets each token once it is sent."""
        self.has_requests = False
        self._limits = limits
        self._context = context
        self._spent = body_bytes

    def check(self, limit: str, field: str, size: int) -> None:
        try:
            self._limits.check(limit, field, size)
        except RequestError as error:
            if limit == "max_input_tokens" and (most := self._limits.max_input_tokens):
                raise ContextLengthError(field, error.problem, size, most) from None
            raise

    def admit(self, request: Request) -> None:
        self.has_requests = True
        self.spend(request_cost(request, self._context, self.is_streamed))

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._limits.max_request_bytes:
            raise RequestError(
                "request",
                f"would take at least {-(-self._spent // 10**6)} MB, where --max-request-mb allows "
                f"{self._limits.max_request_mb}; ask for fewer prompts, texts, samples, beams, tokens or "
                "log-probabilities, or send smaller settings",
            )
