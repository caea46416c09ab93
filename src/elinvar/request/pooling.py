"""What a request for a vector or a score has besides its tokens."""

import msgspec

from elinvar.model.pooling_settings import PoolingSettings, Task
from elinvar.sampling.params import SamplingParams

__all__ = ["NO_SAMPLING", "Pooling", "PoolingSettings", "Task"]

NO_SAMPLING = SamplingParams(max_tokens=0, seed=0)
"""The `params` of every such request."""


class Pooling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Its one event has the `finish_reason` "stop", and the result in `_pooled`."""

    pair_start: int = 0
    """If not 0, the tokens from this position on have the second token type."""
    unpooled: int = 0
    """How many of the first tokens are left out of the pooling."""
    dimensions: int | None = None
    """Keeps only so many of the first."""
    normalize: bool = False
    """Scales what is kept to length 1."""
    sigmoid: bool = False
    """Turns a logit into a probability."""
