"""The server's limits on requests."""

from dataclasses import dataclass, fields

from elinvar.errors import RequestError, SetupError
from elinvar.request.options import flag


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_body_bytes: int = 32 << 20
    """The largest request body or gRPC message."""
    max_json_depth: int = 64
    """The deepest nesting in a JSON body."""
    max_prompt_chars: int = 4 << 20
    """The longest text that is tokenized."""
    max_input_tokens: int | None = None
    """The most tokens in a prompt. By default, all that the context holds."""
    max_n: int = 256
    """The most samples or beams of one prompt."""
    max_prompts: int = 1024
    """The most prompts in one request."""
    max_texts: int = 65536
    """The most texts to embed, or documents to score, in one request."""
    max_stop_strings: int = 256
    """The most stop strings, and the most bad words, in one request."""
    max_stop_chars: int = 1024
    """The longest stop string or bad word."""
    max_queued_requests: int = 4096
    """The most samples or beams that may wait, beyond those that can run."""
    max_request_mb: int = 200
    """The most memory that one request may take: while it is prepared, and by its cost after that."""
    max_prepare_seconds: int = 5
    """The most CPU time for parsing, rendering and tokenizing a request; as much again for each MiB."""
    max_stored_mb: int = 128
    """The memory for stored responses, of which one may take an eighth; 0 stores none."""

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            least = 0 if limit.name in ("max_queued_requests", "max_stored_mb") else 1
            if value is not None and value < least:
                raise SetupError(f"{flag(limit.name)} must be at least {least}")

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_mb * 10**6

    def check(self, limit: str, field: str, size: int) -> None:
        """Refuses `field` if `size` is over the limit of that name."""
        if (most := getattr(self, limit)) is not None and size > most:
            raise RequestError(field, f"is too large: {size}, where {flag(limit)} allows {most}")
