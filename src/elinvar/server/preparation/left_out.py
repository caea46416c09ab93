"""What a client cannot help sending, and the model does not get. Each request's is one line of the log."""

import logging
from collections import Counter
from typing import TypeAlias

from elinvar.server.calls import call_fields, current_call

Omissions: TypeAlias = dict[str, int]
"""How many of each kind."""

_log = logging.getLogger("elinvar.requests")

# A client chooses the names of kinds, so both are bounded.
_MAX_KINDS = 16
_MAX_KIND_CHARS = 64


class LeftOut:
    """A reader fills it in the sandbox, and the service logs it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def add(self, kind: str) -> None:
        kind = kind[:_MAX_KIND_CHARS]
        if kind not in self.counts and len(self.counts) >= _MAX_KINDS:
            kind = "others"
        self.counts[kind] += 1


def log_omissions(omissions: Omissions) -> None:
    if not omissions:
        return
    fields: dict[str, object] = {**call_fields()}
    if call := current_call.get():
        fields["route"] = call.route
    _log.info("left out", extra={"fields": fields | {"what": omissions}})
