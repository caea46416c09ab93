"""What a family's file gives the registry."""

from collections.abc import Callable
from typing import NamedTuple

from elinvar.model.decoder import Decoder
from elinvar.model.fingerprint import Describe, describe_v2
from elinvar.model.settings import Settings


class Family(NamedTuple):
    build: Callable[[Settings], Decoder]
    describe: Describe = describe_v2
    """The description behind its fingerprints. It stays the one that it was released with."""
