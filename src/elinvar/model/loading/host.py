"""What loading needs of the CPU, whichever device runs the model."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from elinvar.backend.base import Backend


class Host(NamedTuple):
    packer: Backend
    """A CPU back end, since packed bytes are hashed before they are placed. Under tensor parallelism it
    packs only what is hashed and dropped, so it is not the one whose memory holds the weights."""
    allocate: Callable[[int], NDArray[np.uint8]]
    """Gives memory for so many bytes of a converted model."""

    @classmethod
    def plain(cls, cpu_backend: Backend) -> "Host":
        return cls(cpu_backend, lambda size: np.empty(size, np.uint8))
