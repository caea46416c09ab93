"""Chooses a replica for a request. The choice changes its speed, and never its answer."""

from collections import OrderedDict
from collections.abc import Sequence

from elinvar.backend.base import BASE, BLOCK_SIZE, Variant
from elinvar.frontend.supervisor import Replica
from elinvar.request.request import Request

_REMEMBERED_PREFIXES = 1 << 16
# Only the start of a prompt is hashed, so that routing takes little time however long the prompt is.
_LONGEST_PREFIX = 1 << 15
# A request ahead in the queue costs about as much as the prefill of this many tokens.
_TOKENS_PER_REQUEST = 128


class Router:
    """Weighs each replica's load against the prompt tokens that it has probably cached."""

    def __init__(self) -> None:
        self._last_sent_to: OrderedDict[int, Replica] = OrderedDict()

    def choose(self, request: Request, replicas: Sequence[Replica], variant: Variant = BASE) -> Replica:
        if len(replicas) == 1:
            return replicas[0]
        prefixes = _prefixes(request, variant)
        cached_tokens = {self._last_sent_to.get(prefix): length for length, prefix in prefixes.items()}
        chosen = min(
            replicas,
            key=lambda replica: _TOKENS_PER_REQUEST * len(replica.requests) - cached_tokens.get(replica, 0),
        )
        for prefix in prefixes.values():
            self._last_sent_to[prefix] = chosen
            self._last_sent_to.move_to_end(prefix)
        while len(self._last_sent_to) > _REMEMBERED_PREFIXES:
            self._last_sent_to.popitem(last=False)
        return chosen


def _prefixes(request: Request, variant: Variant) -> dict[int, int]:
    """A hash of each whole-block prefix, by its length."""
    prefixes = {}
    digest = hash((request.params.cache_salt, variant))
    for end in range(BLOCK_SIZE, min(len(request.prompt), _LONGEST_PREFIX) + 1, BLOCK_SIZE):
        digest = hash((digest, *request.prompt[end - BLOCK_SIZE : end]))
        prefixes[end] = digest
    return prefixes
