"""What an audit is asked to do."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

GenerationCheck = Literal[
    "crowd", "cache", "seeds", "scoring", "stream", "empty", "finish", "pause", "isolation"
]
PoolingCheck = Literal["batch", "order", "load"]
CheckName = Literal[GenerationCheck, PoolingCheck]


@dataclass
class Plan:
    checks: Collection[CheckName] | None
    """None stands for all that suit the model."""
    max_pause: float
    """Seconds by which a long prompt may delay a stream."""
    save: Path | None = None
    """A record to write."""
    against: Path | None = None
    """A record to compare the server with."""
