"""What every protocol is given: the engine, the model's name, and the limits on requests."""

import time
from dataclasses import dataclass, fields

from elinvar.engine.events import Request
from elinvar.engine.options import flag
from elinvar.engine.resolver import Resolver
from elinvar.engine.staged import StagedEngine
from elinvar.engine.subscription import Subscription
from elinvar.errors import RequestError, SetupError


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 32 << 20
    """The largest request body."""
    max_n: int = 256
    """The most samples of one prompt."""
    max_prompts: int = 1024
    """The most prompts in one request."""
    max_stop_strings: int = 256
    """The most stop strings, and the most bad words, in one request."""

    def __post_init__(self) -> None:
        for limit in fields(self):
            if getattr(self, limit.name) < 1:
                raise SetupError(f"{flag(limit.name)} must be at least 1")

    def check(self, limit: str, field: str, count: int) -> None:
        if count > (most := getattr(self, limit)):
            raise RequestError(field, f"may be at most {most} ({flag(limit)}), not {count}")


class Service:
    def __init__(self, engine: StagedEngine, name: str, limits: Limits) -> None:
        self.engine = engine
        self.name = name
        self.limits = limits
        self.started = int(time.time())

    @property
    def resolver(self) -> Resolver:
        return self.engine.resolver

    def serves(self, model: str | None) -> bool:
        """A client may leave out the model, or its owner."""
        return not model or model in (self.name, self.name.rstrip("/").rpartition("/")[2])

    def submit(self, requests: list[Request]) -> Subscription:
        for request in requests:
            self.limits.check("max_n", "n", request.params.n)
            self.limits.check("max_stop_strings", "stop", len(request.params.stop))
            self.limits.check("max_stop_strings", "bad_words", len(request.params.bad_words))
        return self.engine.submit(requests)
